"""A Keras model as a function of its weights, with its heads, its log density and its copies."""

from tfp_bdl._model.batch_norm import BATCH_NORM_BATCH_FACTOR, BatchNormRefresher, batch_norm_inputs
from tfp_bdl._model.blueprint import (
    Blueprint,
    holds_code,
    model_config,
    model_from_config,
    outline_of,
    shorten_keras_error,
)
from tfp_bdl._model.copying import (
    copy_model,
    copy_weights,
    is_graph,
    leaf_layers,
    prepend_preprocessor,
)
from tfp_bdl._model.function import (
    ADDED_LOSS,
    ModelFunction,
    Outputs,
    batch_norm_layers,
    cudnn_layers,
    for_last_activations,
    forward_pass,
    training_pass,
)
from tfp_bdl._model.heads import (
    PerHead,
    check_likelihood,
    check_same_order,
    has_stock_loss,
    head_names,
    head_targets,
    head_weights,
    is_squared_error,
    likelihood_of,
    loss_as_object,
    objection_to_loss,
    per_head,
    read_compiled_loss,
    require_compiled_likelihood,
    scored_heads,
)
from tfp_bdl._model.identity import (
    Identity,
    change_between,
    clean_config,
    hash_users_code,
    outline_in_inference,
    warn_of_unknown_data,
)
from tfp_bdl._model.log_density import LogDensity, NotFixedError, VariablePrior
from tfp_bdl._model.preprocessing import (
    Preprocess,
    has_preprocessor,
    mark_preprocessed,
    preprocess_all,
    preprocess_call,
    preprocessed_pairs,
    preprocessor_layers,
    preprocessor_of,
    preprocessor_seeds,
    raw_inputs,
    unmark_preprocessed,
)
from tfp_bdl._model.random_layers import (
    RandomLayer,
    common_keys,
    derive_seed,
    dropout_scope,
    find_random_layers,
    global_seeds,
    is_random,
    keys_of_mixture,
)
from tfp_bdl._model.rows import treats_rows_alone
from tfp_bdl._model.watching import Watcher
