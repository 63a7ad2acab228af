"""Runs a model as a stage of a Ray Data pipeline.

    python examples/ray_data.py [MODEL]

The stage's actor is the controller, and starts the model's workers on the same cluster. So it asks
for no CPU itself, and the cluster needs one free for each worker.
"""

import sys
from typing import Any

import ray

from orchestrator.api import LLM, SamplingParams


class Complete:
    def __init__(self, model: str) -> None:
        self.llm = LLM(model, pipeline_parallel_size=2, max_model_len=256)

    def __call__(self, batch: dict[str, Any]) -> dict[str, Any]:
        params = SamplingParams(temperature=0, max_tokens=12)
        results = self.llm.generate(batch["prompt"].tolist(), params, use_tqdm=False)
        return batch | {"completion": [result.outputs[0].text for result in results]}


def main(model: str = "HuggingFaceTB/SmolLM2-135M-Instruct") -> None:
    countries = ["France", "Japan", "Kenya", "Peru"]
    prompts = ray.data.from_items([{"prompt": f"The capital of {name} is"} for name in countries])
    completed = prompts.map_batches(
        Complete,
        fn_constructor_args=[model],
        compute=ray.data.ActorPoolStrategy(size=1),  # Each actor is a whole replica.
        batch_size=256,
        num_cpus=0,
    )
    for row in completed.take_all():
        print(f"{row['prompt']}{row['completion']!r}")


if __name__ == "__main__":
    main(*sys.argv[1:])
