"""A Markov chain: its state, its step, and the recording of its draws."""

from tfp_bdl._chain.checkpoint import Checkpoint, RunDirectory, RunStore
from tfp_bdl._chain.defaults import (
    ENSEMBLE_TEMPERATURE,
    augments,
    bytes_of_a_draw,
    count_weights,
    default_priors,
    default_settings,
    default_temperature,
    has_exact_gradient,
    has_stopped_early,
    is_classifier,
    is_linear,
    may_be_cooled,
    reads_images,
)
from tfp_bdl._chain.loop import (
    Advanced,
    Anchor,
    Batches,
    Chunk,
    GroupShape,
    Loop,
    can_compile_loop,
    has_stock_step,
    suits_vectorizing,
)
from tfp_bdl._chain.plan import Executions, Plan, Selection, count_draws, thin_evenly
from tfp_bdl._chain.recorder import (
    BatchNormPass,
    Recorder,
    are_finite,
    changed_weights,
    make_record,
    new_chain,
)
from tfp_bdl._chain.run_state import RunState, Snapshot
from tfp_bdl._chain.stepping import (
    ChainState,
    Dynamics,
    KineticEnergy,
    check_can_sample,
    group_into_bundles,
    has_centres,
    kinetic_energy,
    step,
)
