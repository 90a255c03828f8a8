"""The entry point by which lmms-eval (https://github.com/EvolvingLMMs-Lab/lmms-eval) finds `--model leanvlm`."""

from typing import Any


def manifest() -> Any:
    from lmms_eval.models.registry_v2 import ModelManifest  # importing lmms-eval imports this module

    return ModelManifest("leanvlm", simple_class_path=f"{__package__}.lmms_model.LeanVLM")
