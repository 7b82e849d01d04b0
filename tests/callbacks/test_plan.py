import math

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from tfp_bdl._chain.plan import Plan, Selection, thin_evenly
from tfp_bdl._rules import Cycles, Stages


@st.composite
def plans(draw):
    cycles = Cycles(draw(st.integers(20, 50)), 0.7)
    return Plan(
        Stages(cycles, settling=draw(st.integers(0, 2))),
        per_cycle=draw(st.none() | st.integers(1, 4)),
        every=draw(st.integers(1, 9)),
        burn_in=draw(st.integers(0, 60)),
    )


@given(plans(), st.integers(0, 200))
def test_steps_lie_in_sampling_stages_however_the_run_is_cut(plan, cut):
    steps = plan.between(0, 200)
    assert steps.tolist() == [*plan.between(0, cut), *plan.between(cut, 200)]
    assert (np.diff(steps) > 0).all()
    assert (steps > plan.burn_in).all()
    assert np.all(plan.cycles.is_sampling(steps - 1))


@given(st.integers(1, 300), st.integers(1, 20))
def test_thinning_is_even_and_keeps_the_last(total, count):
    kept = thin_evenly(np.arange(1, total + 1), count)
    assert (len(kept), kept[-1]) == (min(total, count), total)
    assert np.ptp(np.diff(kept, prepend=0)) <= 1


@settings(max_examples=200)
@given(st.integers(1, 6), st.integers(1, 40), st.integers(1, 15), st.sampled_from([40, math.inf]))
def test_replaying_steps_thins_as_the_first_time(max_samples, killed_at, replayed, length):
    def run(start, end, held):
        selection = Selection(Plan(Stages()), max_samples, first_step=0)
        selection.look_ahead(start, length - start, has_samples=True)
        for step in range(start + 1, end + 1):
            if selection.due(step - 1, step, held) and not selection.was_thinned_away(step, held):
                held = held | {step}
                held -= {selection.surplus(held)}
        return held

    resumed = run(max(killed_at - replayed, 0), 40, run(0, killed_at, set()))
    assert resumed == run(0, 40, set())
