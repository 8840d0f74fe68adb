"""Runs inside the peers' environment. Each function imports its tool, then returns the work to time."""

import json
import re
import shutil
import sys
import time
from pathlib import Path


def mergekit(*recipes_and_outputs):
    import yaml
    from mergekit.config import MergeConfiguration
    from mergekit.merge import MergeOptions, run_merge

    def work():
        options = MergeOptions(quiet=True, write_model_card=False, random_seed=0)
        for recipe, output in zip(recipes_and_outputs[::2], recipes_and_outputs[1::2]):
            configuration = MergeConfiguration.model_validate(
                yaml.safe_load(Path(recipe).read_text())
            )
            run_merge(configuration, output, options)

    return work


def warm_mergekit(recipe, output):
    """Its first merge in a process takes seconds longer, so a quick one goes ahead, untimed."""
    import yaml

    given = yaml.safe_load(Path(recipe).read_text())
    models = [{"model": given["models"][0]["model"]}]
    first = Path(recipe).with_name("first.yml")
    first.write_text(
        yaml.safe_dump({"merge_method": "linear", "models": models, "parameters": {"weight": 1}})
    )
    mergekit(first, output)()
    shutil.rmtree(output)
    return mergekit(recipe, output)


def mecha(output, *paths):
    import sd_mecha
    import torch

    def work():
        recipe = sd_mecha.n_average(*(sd_mecha.model(path) for path in paths))
        sd_mecha.merge(
            recipe, output=output, merge_dtype=torch.float32, output_dtype=torch.bfloat16
        )

    return work


def peft(base, adapter, output):
    from peft import PeftModel
    from transformers import LlamaForCausalLM

    def work():
        model = PeftModel.from_pretrained(LlamaForCausalLM.from_pretrained(base), adapter)
        model.merge_and_unload().save_pretrained(output)

    return work


if __name__ == "__main__":
    work = globals()[sys.argv[1]](*sys.argv[2:])
    start = time.perf_counter()
    work()
    seconds = time.perf_counter() - start
    status = Path("/proc/self/status")
    peak = int(re.search(r"VmHWM:\s*(\d+)", status.read_text())[1]) * 1024 if status.exists() else 0
    print(json.dumps({"seconds": seconds, "peak": peak}))
