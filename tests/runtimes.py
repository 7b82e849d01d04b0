"""Exported models, each run by its own runtime in a process that has never seen tfp_bdl."""

import pickle

from tests import problems
from tests.backends import tf

RUN = """
import pathlib, pickle, sys
{}
folder = pathlib.Path(sys.argv[1])
inputs = pickle.loads((folder / "inputs").read_bytes())
results = {{name: run(str(folder / name), x) for name, x in inputs.items()}}
assert not set({}) & set(sys.modules)
(folder / "results").write_bytes(pickle.dumps(results))
"""
TENSORFLOW = """
import tensorflow as tf
def run(path, x):
    signature = tf.saved_model.load(path).signatures["serving_default"]
    names = signature.structured_input_signature[1]
    feeds = x if isinstance(x, dict) else dict.fromkeys(names, x)
    return {k: v.numpy() for k, v in signature(**tf.nest.map_structure(tf.constant, feeds)).items()}
"""
LITERT = """
from ai_edge_litert.interpreter import Interpreter
def run(path, x):
    runner = Interpreter(path + ".tflite").get_signature_runner()
    return runner(**x if isinstance(x, dict) else dict.fromkeys(runner.get_input_details(), x))
"""
ONNX = """
import onnxruntime
def run(path, x):
    session = onnxruntime.InferenceSession(path + ".onnx")
    values = session.run(None, x if isinstance(x, dict) else {session.get_inputs()[0].name: x})
    return {output.name: value for output, value in zip(session.get_outputs(), values)}
"""


def saved_model(served, path):
    served.export(path, verbose=False)


def litert(served, path):
    built_in = {"supported_ops": [tf.lite.OpsSet.TFLITE_BUILTINS]}
    served.export(f"{path}.tflite", format="litert", verbose=False, target_spec=built_in)


def onnx(served, path):
    served.export(f"{path}.onnx", format="onnx", verbose=False)


# How to export, how to run, and a package that running must not import.
ALL = {
    "SavedModel": (saved_model, TENSORFLOW, "tensorflow_probability"),
    "LiteRT": (litert, LITERT, "tensorflow"),
    "ONNX": (onnx, ONNX, "tensorflow"),
}


def run_exported(runtime, models, inputs, folder):
    """The outputs of each of `models`, a dict, for the `inputs` of the same name."""
    export, code, absent = ALL[runtime]
    for name, served in models.items():
        export(served, folder / name)
    (folder / "inputs").write_bytes(pickle.dumps(inputs))
    ended = problems.run_python(RUN.format(code, ["tfp_bdl", absent]), folder)
    assert ended.returncode == 0, ended.stderr
    results = pickle.loads((folder / "results").read_bytes())
    assert results.keys() == models.keys()
    return results
