"""What is public must keep working, so it changes only on purpose: `make api` records a change."""

import enum
import inspect

import tfp_bdl
from tests import problems
from tests.signatures import describe

RECORD = problems.ROOT / "tests" / "public_api.txt"


def test_the_public_names_and_signatures_are_the_recorded_ones():
    assert list(describe(tfp_bdl)) == RECORD.read_text().splitlines(), "If meant, run `make api`."


def test_every_public_module_is_in_the_reference():
    modules = {name for name in tfp_bdl.__all__ if inspect.ismodule(getattr(tfp_bdl, name))}
    pages = {page.stem for page in (problems.ROOT / "docs" / "api").glob("*.md")}
    assert pages == modules | {"index"}


def test_every_public_class_has_a_repr_of_its_own():
    """Each room's tests check the text. Python's and Keras's own reprs show no setting."""
    modules = [tfp_bdl, *filter(inspect.ismodule, (getattr(tfp_bdl, n) for n in tfp_bdl.__all__))]
    public = [getattr(module, name) for module in modules for name in module.__all__]
    classes = [value for value in public if inspect.isclass(value)]
    assert len(classes) > 60

    def has_useful_repr(cls):
        owner = next(base for base in cls.__mro__ if "__repr__" in vars(base))
        is_ours = owner.__module__.startswith(("tfp_bdl.", "sklearn."))
        return is_ours or issubclass(cls, enum.Enum | Warning)

    assert [cls.__name__ for cls in classes if not has_useful_repr(cls)] == []


if __name__ == "__main__":
    RECORD.write_text("".join(f"{line}\n" for line in describe(tfp_bdl)))
