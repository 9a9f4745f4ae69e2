"""Checks that Python's safetensors finds in each checkpoint the tensors that its manifest lists."""

import json
import sys
from pathlib import Path

from safetensors.numpy import load_file

assert sys.argv[1:]
for folder in map(Path, sys.argv[1:]):
    for shard in json.loads((folder / "manifest.json").read_text())["shards"]:
        assert load_file(folder / shard["file"]).keys() == shard["tensors"].keys(), shard["file"]
