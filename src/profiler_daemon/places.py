"""Places in the job's code, and which of them are the user's own."""

import re
import sys
from typing import NamedTuple

# torch's profiler cuts each file's path at its entry in sys.path, so only its first name tells a library.
_LIBRARIES = frozenset(sys.stdlib_module_names) | {
    *(
        "torch",
        "torchvision",
        "torchaudio",
        "torchdata",
        "torchrec",
        "torchmetrics",
        "torch_xla",
        "triton",
        "functorch",
    ),
    *("transformers", "accelerate", "datasets", "tokenizers", "peft", "trl", "diffusers", "safetensors", "timm"),
    *("lightning", "pytorch_lightning", "lightning_fabric", "lightning_utilities", "deepspeed", "megatron", "vllm"),
    *("apex", "flash_attn", "xformers", "transformer_engine", "fbgemm_gpu", "einops", "ray", "hydra", "wandb", "tqdm"),
    *("numpy", "scipy", "pandas", "sklearn", "PIL", "IPython", "ipykernel", "tornado", "profiler_daemon"),
}
# The last is this package, which is not the user's code even when it is installed from a clone.
_PACKAGES = re.compile(r"/(?:site|dist)-packages/|/(?=profiler_daemon/)")
_INSTALLED = re.compile(r"/(site|dist)-packages/|/lib(64)?/python3[.\d]*t?/|/torchinductor_|^<(?!stdin|string|ipython)")

FETCHING_FILE = "utils/data/_utils/fetch.py"  # The end of the path of the code with which torch makes a batch.
_SAVES = re.compile(
    r"(torch/serialization|safetensors/\w+|numpy/lib/_?npyio\w*)\.py:_?(legacy_)?save|torch/distributed/checkpoint/.*:\w*save"
    r"|.*:_?(save_pretrained|save_checkpoint|dump_checkpoint|save_model|save_state|_optimizer_and_scheduler)$"
)


class Place(NamedTuple):
    function: str
    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.function} ({self.file.rpartition('/')[2]}:{self.line})"


def package_of(file: str) -> str:
    """The top package of an installed file. Of any other, the first name in its path."""
    return _PACKAGES.split(file)[-1].partition("/")[0].removesuffix(".py")


def is_library(file: str) -> bool:
    """Whether it is of torch, another installed package or the standard library."""
    return bool(_INSTALLED.search(file)) or package_of(file) in _LIBRARIES


def is_saving(place: Place) -> bool:
    return is_library(place.file) and bool(_SAVES.search(f"{place.file}:{place.function}"))


def begins_child(place: Place) -> bool:
    """A forked worker's stack goes on past this frame into its parent's, which says nothing of the worker."""
    return place.function == "_bootstrap" and place.file.endswith("multiprocessing/process.py")
