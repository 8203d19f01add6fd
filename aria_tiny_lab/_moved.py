"""The module paths that learners' copies of the chapters import from, and where their names live now."""

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType

_PACKAGE = "aria_tiny_lab."
# An old module, and the modules that hold its names. One with none was only a folder.
MOVED = {
    "diagnosis.check": ["runs.check"],
    "diagnosis.compare": ["runs.compare"],
    "diagnosis.logprobs": ["servers.logprobs", "servers.evidence"],
    "diagnosis.top5": ["incidents.rms_norm.top5"],
    "engines": [],
    "engines.client": ["servers.client"],
    "engines.lab": ["course.first_edition"],
    "engines.replies": ["servers.replies"],
    "engines.vllm": ["course.first_edition", "vllm_engine.engine"],
    "engines.vllm_cpu": ["vllm_engine.cpu"],  # an older install names it as vLLM's plugin
    "experiments": [],
    "experiments.all_reduce": ["incidents.aria.all_reduce"],
    "experiments.drift": ["incidents.rms_norm.experiment"],
    "experiments.fault_benchmark": ["course.faults.benchmark"],
    "experiments.survey": ["incidents.survey.experiment", "incidents.survey.findings"],
    "experiments.survey_mends": ["incidents.survey.fixes"],
    "experiments.sweep": ["incidents.aria.experiment"],
    "experiments.upstream_test": ["incidents.rms_norm.upstream_test"],
    "faults": [],
    "faults.local": ["course.faults.local"],
    "faults.subjects": ["course.faults.subjects"],
    "kernels.arithmetic": ["kernels.norm_arithmetic", "incidents.rms_norm.kernels"],
    "kernels.rms_norm": ["incidents.rms_norm.kernels"],
    "kernels.triton_norm": ["incidents.rms_norm.triton_kernel"],
    "models.aria_layout": ["incidents.aria.layout"],
    "models.further": ["course.further"],
    "models.norms": ["incidents.rms_norm.wiring"],
    "models.tiny_aria": ["incidents.aria.model"],
    "models.tiny_mixtral": ["incidents.rms_norm.model"],
    "parallel": [],
    "parallel.aria": ["incidents.aria.sharded"],
    "parallel.layers": ["incidents.aria.layers"],
    "parallel.weights": ["incidents.aria.weights"],
    "plots": [],
    "plots.coherence": ["incidents.aria.figure"],
    "plots.drift": ["incidents.rms_norm.figure"],
    "plots.page": ["course.page"],
    "plots.survey": ["incidents.survey.figure"],
    "provenance": ["devices", "dtypes", "versions"],
    "teaching": [],
    "teaching.exercises": ["course.exercises"],
    "teaching.mystery": ["course.mystery"],
}


class _Importer:
    """Makes an old module when it is imported, out of the names of its new homes."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        old = name.removeprefix(_PACKAGE)
        if old == name or old not in MOVED:
            return None
        return ModuleSpec(name, self, is_package=not MOVED[old])  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        for home in MOVED[module.__name__.removeprefix(_PACKAGE)]:
            for name, value in vars(import_module(_PACKAGE + home)).items():
                vars(module).setdefault(name, value)


def install() -> None:
    sys.meta_path.insert(0, _Importer())  # first, since an old folder may linger with its byte code
