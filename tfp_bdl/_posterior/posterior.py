"""`Posterior`, which every inference method returns."""

import copy
from collections.abc import Iterable, Sequence
from typing import Any, Self

import keras
import numpy as np

from tfp_bdl._backend import replicas
from tfp_bdl._base import Inputs, Nest, PathLike, Targets, TensorLike, Verbose, checks, configs
from tfp_bdl._model import PerHead, check_likelihood, read_compiled_loss
from tfp_bdl._posterior import evaluation, sources
from tfp_bdl._posterior.noise import Reruns
from tfp_bdl._posterior.predicting import BATCH_SIZE, Passes, require_posterior_likelihood
from tfp_bdl._posterior.served import Decider, served_model
from tfp_bdl._store import Draw, Draws, open_store, write_store
from tfp_bdl._units import weights_in_users_model
from tfp_bdl.likelihoods import Likelihoods


class Posterior:
    """Draws of a model's weights, and the likelihood that reads its outputs.

    Get one from `tfp_bdl.sample`, `tfp_bdl.laplace`, a callback's `posterior`, `from_model`,
    `from_chain`, `load` or `merge`. Each draw is one function from inputs to outputs, and the
    posterior predicts with their mixture. It neither changes the model nor follows later edits of
    it, threads may share it, and it can be pickled. `len(posterior)` counts the draws, and
    `posterior[10:]` is the posterior of some of them.

    Wherever a method takes `x` and `y`, they may be arrays, lists, tensors or pandas objects, or
    dicts or tuples of them; or `x` is a finite, batched `tf.data.Dataset`, `PyDataset` or
    generator, which is read once. Sparse and ragged inputs are not supported.

    >>> import keras
    >>> import numpy as np
    >>> import tfp_bdl as bdl
    >>> rng = np.random.default_rng(0)
    >>> x = rng.normal(size=(1000, 1))
    >>> y = rng.normal(2 * x, 0.1)
    >>> layer = bdl.layers.MeanFieldDense(1, num_data=len(x))
    >>> model = keras.Sequential([keras.Input((1,)), layer])
    >>> model.compile("adam", bdl.likelihoods.Normal(0.1))
    >>> bdl.initializers.iblm(model, x, y, verbose=0)  # This linear model needs no more training.
    >>> posterior = bdl.Posterior.from_model(model, num_draws=20)
    >>> low, high = posterior.predict([[1.0]], verbose=0).interval(0.9)
    >>> round(low.item(), 1), round(high.item(), 1)
    (1.8, 2.2)
    >>> round(posterior.evaluate(x, y, verbose=0)["coverage_90"], 1)
    0.9

    Args:
        draws: The draws. Only the author of a new inference method needs this constructor.
        likelihood: What to predict with: one, or a list or dict with one per head. With None there
            is only `predict_draws`.
    """

    def __init__(self, draws: Sequence[Draw], likelihood: Likelihoods) -> None:
        if not draws:
            raise ValueError("A posterior needs at least one draw. Received: none")
        self._draws = draws if isinstance(draws, Draws) else Draws(draws)
        self._likelihood = check_likelihood(likelihood)
        self._weights = checks.shares([draw.weight for draw in draws], len(draws))

    @classmethod
    def from_model(
        cls,
        model: keras.Model,
        *,
        num_draws: int,
        likelihood: Likelihoods = None,
        dropout: bool | None = None,
        seed: int | None = None,
    ) -> Self:
        """Draws from a variational model or, by Monte Carlo dropout, from one with Dropout layers.

        The weights are copied once. A draw adds only a key, from which each random layer gets the
        same weights or mask for every input. A deterministic model with `num_draws=1` gives a
        member of an ensemble, for `merge`.

        Monte Carlo dropout is from Gal & Ghahramani 2016, [Dropout as a Bayesian Approximation:
        Representing Model Uncertainty in Deep Learning](https://arxiv.org/abs/1506.02142).

        >>> import keras
        >>> import numpy as np
        >>> import tfp_bdl as bdl
        >>> layers = [keras.layers.Dense(32), keras.layers.Dropout(0.5), keras.layers.Dense(3)]
        >>> model = keras.Sequential([keras.Input((2,)), *layers])
        >>> model.compile("adam", bdl.likelihoods.Categorical())
        >>> posterior = bdl.Posterior.from_model(model, num_draws=20, seed=0)
        >>> logits = posterior.predict_draws(np.ones((5, 2)), verbose=0)
        >>> logits.shape
        (20, 5, 3)
        >>> np.allclose(logits[0], logits[1])  # Two draws differ,
        False
        >>> np.allclose(logits[:, 0], logits[:, 1], atol=1e-6)  # but each is one function.
        True

        Args:
            model: A built Keras model.
            num_draws: How many functions to draw.
            likelihood: What to predict with: one, or a list or dict with one per head. By default
                it is read from the compiled loss.
            dropout: Whether Keras's dropout acts: its layers, and that inside recurrent and
                attention layers. By default it does if there is more than one draw, and no
                variational layer. BatchNorm stays in inference mode.
            seed: Sets the draws. More draws from one seed extend the fewer.

        Returns:
            A posterior of independent draws, which later training of the model does not change.

        Raises:
            ValueError: If the model is unbuilt, or has nothing random for several draws to differ
                in.
        """
        draws = sources.random_layer_draws(model, num_draws, dropout, seed)
        return cls(draws, read_compiled_loss(model) if likelihood is None else likelihood)

    def __len__(self) -> int:
        return len(self._draws)

    def __getitem__(self, index: int | slice | Sequence[int] | np.ndarray) -> Self:
        """Some of the draws, with their shares scaled to sum to 1.

        Args:
            index: A position, a slice, a list of positions or a boolean mask.

        Returns:
            A posterior, even of a single draw.
        """
        chosen = np.atleast_1d(np.arange(len(self))[index])
        return type(self)([self._draws[i] for i in chosen], self._likelihood)

    def __repr__(self) -> str:
        method = configs.show(self.settings.get("method"))
        return (
            f"Posterior(method={method}, draws={len(self)}, chains={len(set(self.chains))}, "
            f"likelihood={configs.show(self._likelihood)})"
        )

    @property
    def likelihood(self) -> Likelihoods:
        """The likelihood of the model's outputs, or None. Several heads may have a list or dict."""
        return self._likelihood

    @property
    def settings(self) -> dict[str, Any]:
        """The settings that made the posterior, whether chosen or given. `save` keeps them.

        They include the `method` and, after sampling, the `temperature`, `prior`, `epochs`,
        `batch_size` and `num_data`, and the `columns` of data frames. Where merged chains differ, a
        list has each chain's value.
        """
        of_chains = list({chain.id: chain.settings for chain in self._draws.chains}.values())
        names = dict.fromkeys(name for settings in of_chains for name in settings)
        values = {name: [settings.get(name) for settings in of_chains] for name in names}
        return copy.deepcopy(
            {k: each[0] if each.count(each[0]) == len(each) else each for k, each in values.items()}
        )

    @property
    def weights(self) -> np.ndarray:
        """Each draw's share of the mixture; they sum to 1, and `reweight` sets them.

        These are not the network's weights, which `get_weights` gives.
        """
        return self._weights.copy()

    @property
    def chains(self) -> list[str]:
        """The id of the run that each draw came from."""
        return [draw.chain.id for draw in self._draws]

    @property
    def steps(self) -> list[int | None]:
        """How many optimizer steps had been taken at each draw; None where it is not recorded."""
        return [draw.record.step for draw in self._draws]

    @property
    def cycles(self) -> list[int | None]:
        """The cycle of each draw, from 0; None for a draw that is not of a cyclical run."""
        return [draw.record.cycle for draw in self._draws]

    @property
    def step_sizes(self) -> list[float | None]:
        """The learning rate of the step that made each draw; None where it is not recorded."""
        return [draw.record.step_size for draw in self._draws]

    def get_weights(self, index: int) -> list[np.ndarray]:
        """The network's weights in one draw. The draws' shares of the mixture are in `weights`.

        The draws of `from_model` all have the model's own weights, and differ in what its layers
        draw. The draws of `laplace` predict through the linearised network, so the model with their
        weights would predict differently. If `sample` standardised the data, the weights returned
        are for data in its original units.

        Args:
            index: The draw's position; a negative one counts from the end.

        Returns:
            A copy of each of `model.weights`, as `model.set_weights` takes them.

        Raises:
            ValueError: If `sample` standardised the data, and the model's first and last layers
                cannot absorb that. For example, a layer without a bias cannot absorb a shift.
        """
        draw = self._draws[index]
        weights = [np.array(value) for value in draw.weights()]
        return weights_in_users_model(draw.chain.function.model, weights)

    def predict(
        self, x: Inputs, *, batch_size: int = BATCH_SIZE, verbose: Verbose = "auto"
    ) -> PerHead:
        """The predictive distribution for some inputs. It holds every draw's outputs.

        Args:
            x: The inputs, or a dataset of batches.
            batch_size: Examples per pass of the model. A dataset keeps its own batches.
            verbose: 1 shows a progress bar, 0 none, and `"auto"` one after two seconds.

        Returns:
            A `Prediction`; for several heads, one per head, in the structure of the outputs.

        Raises:
            ValueError: If the posterior has no likelihood; `with_likelihood` gives it one.
            MemoryError: At once, if the outputs would take over half of the machine's memory.
        """
        require_posterior_likelihood(self._likelihood)
        options: dict[str, Any] = {"batch_size": batch_size, "verbose": verbose}
        passes = Passes(self._draws, self._likelihood, x, mixes_noise=True, **options)
        outputs = passes.run_all()
        if passes.has_noise:
            predictions = Reruns(passes, self._weights).predictions(passes, outputs)
        else:
            predictions = passes.predictions(outputs, self._weights)
        return keras.tree.pack_sequence_as(passes.structure, predictions)

    def predict_draws(
        self, x: Inputs, *, batch_size: int = BATCH_SIZE, verbose: Verbose = "auto"
    ) -> PerHead:
        """Each draw's raw outputs, such as logits. It needs no likelihood.

        Args:
            x: The inputs, or a dataset of batches.
            batch_size: Examples per pass of the model. A dataset keeps its own batches.
            verbose: 1 shows a progress bar, 0 none, and `"auto"` one after two seconds.

        Returns:
            An array `[draws, examples, ...]`; for several heads, one per head, in the structure of
                the outputs.

        Raises:
            MemoryError: At once, if the outputs would take over half of the machine's memory.
        """
        passes = Passes(self._draws, None, x, batch_size=batch_size, verbose=verbose)
        return keras.tree.pack_sequence_as(passes.structure, passes.run_all().values)

    def evaluate(
        self,
        x: Inputs,
        y: Targets = None,
        *,
        sample_weight: Nest = None,
        batch_size: int = BATCH_SIZE,
        verbose: Verbose = "auto",
    ) -> dict[str, float]:
        """The scores of the mixture, in memory that grows with neither the draws nor the data.

        Args:
            x: The inputs, or a dataset of `(x, y)` or `(x, y, sample_weight)` batches.
            y: Their targets; None with a dataset.
            sample_weight: How many times each example or each target counts; for several heads, one
                array or one for each. A target of weight 0 is never read, so it may be NaN.
            batch_size: Examples per pass of the model. A dataset keeps its own batches.
            verbose: 1 shows a progress bar, 0 none, and `"auto"` one after two seconds.

        Returns:
            The scores by name, as `metrics` defines them. Classifiers get `nll`, `accuracy`, `ece`,
                `brier` and, past five classes, `top_5_accuracy`; regression gets `nll`, `rmse` and
                `coverage_90`. A built-in likelihood of real numbers also gets `crps`, if all the
                draws' outputs for one example fit in 512 KB. With several heads `nll` is joint, and
                each head's scores have its name in front. Censored targets get only `nll`.

        Raises:
            ValueError: If the posterior has no likelihood; `with_likelihood` gives it one.
        """
        require_posterior_likelihood(self._likelihood)
        draws, shares = self._with_a_share()
        options: dict[str, Any] = {"batch_size": batch_size, "verbose": verbose}
        passes = Passes(draws, self._likelihood, x, y, sample_weight, mixes_noise=True, **options)
        return evaluation.evaluate(passes, shares)

    def as_model(self, *, level: float = 0.9) -> keras.Model:
        """The whole mixture as one Keras model, to serve, convert or differentiate.

        It holds the draws' weights, and the frozen ones once. Nothing in it is random: the weights
        of mean-field layers and the masks of dropout are those of the posterior's draws.

        >>> import keras
        >>> import numpy as np
        >>> import tensorflow as tf
        >>> import tfp_bdl as bdl
        >>> line = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, use_bias=False)])
        >>> slopes = [np.float32([[[1.0]], [[3.0]]])]
        >>> posterior = bdl.Posterior.from_chain(line, slopes, likelihood=bdl.likelihoods.Normal(1))
        >>> served, x = posterior.as_model(), tf.Variable([[0.5]])
        >>> with tf.GradientTape() as tape:
        ...     answer = served(x)
        >>> sorted(answer), tape.gradient(answer["mean"], x).numpy().item()
        (['aleatoric', 'epistemic', 'high', 'low', 'mean', 'stddev'], 2.0)

        Args:
            level: The probability of the interval from `low` to `high`.

        Returns:
            A model from the original inputs to a dict of `mean`, `stddev`, `epistemic`, `aleatoric`
                and, for regression, `low` and `high`, as `Prediction` defines them. With several
                heads, each key has its head's name in front.

        Raises:
            ValueError: If the posterior has no likelihood; `with_likelihood` gives it one.
            MemoryError: At once, if the weights would take over a quarter of the machine's memory,
                or of an accelerator's free memory.
        """
        level = checks.fraction("level", level, zero=False, one=False)
        return serve(self, level)

    def reweight(
        self,
        by: str | TensorLike,
        x: Inputs = None,
        y: Targets = None,
        *,
        batch_size: int = BATCH_SIZE,
        verbose: Verbose = "auto",
    ) -> Self:
        """The same draws with other shares of the mixture.

        Weighting by cycle is from Zhang et al. 2020, [Cyclical Stochastic Gradient MCMC for
        Bayesian Deep Learning](https://arxiv.org/abs/1902.03932).

        Args:
            by: A number per draw, or one of three rules. `"equal"` is as a collector gives them.
                `"step_size"` makes averages consistent under a decaying schedule. `"cycle"` weights
                each cycle by the harmonic mean of its draws' likelihoods, which is very noisy, and
                tends to pick one cycle.
            x: For `"cycle"` only, all the training inputs, or a dataset of them with their targets.
            y: Their targets; None with a dataset.
            batch_size: Examples per pass of the model. A dataset keeps its own batches.
            verbose: 1 shows a progress bar, 0 none, and `"auto"` one after two seconds.

        Returns:
            A new posterior, whose `weights` replace the old ones.

        Raises:
            ValueError: If a draw does not record the step size or the cycle that `by` asks for.
        """
        if not isinstance(by, str):
            weights = by
        elif checks.one_of("by", by, ("equal", "step_size", "cycle")) == "cycle":
            weights = evaluation.cycle_weights(
                self._draws, self._likelihood, x, y, batch_size=batch_size, verbose=verbose
            )
        else:
            weights = None if by == "equal" else evaluation.recorded(self._draws, "step_size")
        return type(self)(sources.reweighted(self._draws, weights), self._likelihood)

    def with_likelihood(self, likelihood: Likelihoods) -> Self:
        """The same draws, read by another likelihood.

        Args:
            likelihood: One, or a list or dict with one per head, where None leaves a head unscored.

        Returns:
            A new posterior.
        """
        return type(self)(self._draws, likelihood)

    def merge(self: "Posterior | Iterable[Posterior]", *others: "Posterior") -> "Posterior":
        """Pools chains or the members of an ensemble: `Posterior.merge([a, b])` or `a.merge(b)`.

        Each counts in proportion to its number of draws. The architectures may differ, but not the
        shapes of their outputs. Chains that had one seed are not independent, and get a warning.

        Args:
            *others: The posteriors to pool with this one, or with the list given in its place.

        Returns:
            A posterior of all the draws, in order. Each keeps its id in `chains`.

        Raises:
            ValueError: If their likelihoods differ, which `with_likelihood` corrects; or if they
                were trained on data frames with different columns.
        """
        parts = [self, *others] if not isinstance(self, Iterable) else [*self, *others]
        if not parts or not all(isinstance(part, Posterior) for part in parts):
            raise TypeError(f"`merge` must be given one posterior or more. Received: {parts!r}")
        return Posterior(*sources.merged_draws([(draws_of(p), p.likelihood) for p in parts]))

    @classmethod
    def from_chain(
        cls,
        target: keras.Model | sources.HasModel,
        states: Nest,
        *,
        results: Nest = None,
        likelihood: Likelihoods = None,
    ) -> Self:
        """The posterior of a `tfp.mcmc` run. It warns of a chain that never moved.

        Args:
            target: The `mcmc.ModelTarget`, or its model.
            states: What `sample_chain` returned: the trainable weights, `[draws, *chains, ...]`.
            results: One of our kernels' results at each draw, if `states` does not hold them. With
                them, exploration and adaptation are left out, and step sizes are recorded.
            likelihood: By default the target's, or else the compiled loss.

        Returns:
            A posterior held in memory, with one chain's draws after another's.

        Raises:
            ValueError: If the states are not finite, do not fit the model, or hold no sample.
        """
        return cls(*sources.mcmc_draws(target, states, results, likelihood))

    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Writes the posterior to a directory, whole or not at all, for `load` to open.

        The weights are always stored, and the architecture when Keras can serialise it.

        Args:
            path: A directory on a local or mounted disk. It is made if need be. Or a bucket's
                address as a string, such as `"gs://bucket/run"`, which needs the extra `remote`.
                A bucket has no lock, so let one process at a time save to an address.
            overwrite: Whether to replace a posterior that is stored there.

        Raises:
            FileExistsError: If `path` holds a posterior and `overwrite` is False, or a run is
                writing there.
            ValueError: If this posterior reads its own draws from `path`.
        """
        write_store(path, self._draws, self._likelihood, overwrite=overwrite)

    @classmethod
    def load(
        cls,
        path: PathLike,
        *,
        model: keras.Model | Sequence[keras.Model] | None = None,
        likelihood: Likelihoods = None,
        custom_objects: dict[str, Any] | None = None,
        skip_damaged: bool = False,
    ) -> Self:
        """Opens a saved posterior, or a collector's directory, live or killed.

        The draws stay on disk, and are read a few at a time. Those in a bucket are first copied to
        a temporary directory, which lasts as long as they do.

        Args:
            path: The directory, or a bucket's address as a string.
            model: A built model to use in place of the stored architecture, or one per chain.
            likelihood: One to use in place of the stored one.
            custom_objects: Classes that the stored ones need, as in `keras.saving.load_model`.
            skip_damaged: Whether to warn of damaged or missing draws, instead of raising.

        Returns:
            A posterior of the draws that are there now. A local directory must remain in place.

        Raises:
            FileNotFoundError: If `path` holds no posterior.
            ValueError: If a file is damaged or from a newer version; or if Keras cannot rebuild the
                model or the likelihood, which must then be given.
        """
        with open_store(path) as store:
            return cls(*store.read(model, likelihood, custom_objects, skip_damaged=skip_damaged))

    def _with_a_share(self) -> tuple[Draws, np.ndarray]:
        """The draws that count in the mixture, and their shares."""
        counts = self._weights > 0
        return draws_of(self if counts.all() else self[counts]), self._weights[counts]


def serve(posterior: Posterior, level: float | None, decider: Decider | None = None) -> keras.Model:
    require_posterior_likelihood(posterior.likelihood)
    draws, shares = posterior._with_a_share()  # noqa: SLF001
    with replicas.locally():
        return served_model(draws, shares, posterior.likelihood, level, decider)


def draws_of(posterior: Posterior) -> Draws:
    """A posterior's draws. Anything that is not a posterior is refused."""
    if not isinstance(posterior, Posterior):
        rule = "a `tfp_bdl.Posterior`, such as `collector.posterior`"
        raise TypeError(checks.message("posterior", rule, posterior))
    return posterior._draws  # noqa: SLF001
