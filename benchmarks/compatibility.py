"""Runs unmodified lm_eval and guidellm against a server, and compares lm_eval's results with its transformers back end.

python -m benchmarks.compatibility [MODEL]

Both programs must be on PATH: pip install 'lm-eval[api]' accelerate 'guidellm[vision]'
"""

import argparse
import json
import os
import random
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer

from tests import servers
from tests.paths import SMOLVLM

NUM_QUESTIONS = 40
NUM_IMAGES = 4
LOGPROB_TOLERANCE = 1e-3
TASKS = {
    "local_mc": {
        "output_type": "multiple_choice",
        "doc_to_choice": "choices",
        "doc_to_target": "label",
        "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
    },
    "local_gen": {
        "output_type": "generate_until",
        "doc_to_target": " {{choices[label]}}",
        "generation_kwargs": {"until": ["\n"], "max_gen_toks": 8, "do_sample": False},
        "metric_list": [{"metric": "exact_match"}],
    },
}


def write_tasks(folder: Path) -> None:
    """Sums that a small model gets partly right, so that equal scores mean something."""
    chance = random.Random(0)
    lines = []
    for _ in range(NUM_QUESTIONS):
        a, b = chance.randrange(2, 13), chance.randrange(2, 13)
        choices = [str(a + b + offset) for offset in chance.sample(range(-1, 3), 4)]
        question = f"2 + 3 = 5\n9 + 8 = 17\n{a} + {b} ="
        lines.append(json.dumps({"question": question, "choices": choices, "label": choices.index(str(a + b))}))
    (questions := folder / "questions.jsonl").write_text("\n".join(lines))
    source = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(questions)}}, "test_split": "test"}
    for name, task in TASKS.items():
        (folder / f"{name}.yaml").write_text(json.dumps({"task": name, "doc_to_text": "question"} | source | task))


def save_text_model(model: str, folder: Path) -> None:
    """lm_eval's `hf` back end loads only text models, so transformers writes this one's decoder out alone."""
    whole = AutoModelForImageTextToText.from_pretrained(model, dtype=torch.float32)
    decoder = AutoModelForCausalLM.from_config(whole.config.text_config)
    decoder.model = whole.model.text_model
    decoder.lm_head = whole.lm_head
    decoder.generation_config = whole.generation_config
    decoder.save_pretrained(folder)
    AutoTokenizer.from_pretrained(model).save_pretrained(folder)


def run(folder: Path, command: str) -> None:
    quiet = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_CACHE": str(folder / "datasets"), "NO_PROXY": "127.0.0.1"}
    subprocess.run(command.split(), cwd=folder, env=os.environ | quiet, check=True)


def evaluate(folder: Path, back_end: str, arguments: str) -> tuple[dict[str, float], list[float], list[str]]:
    """The scores, each choice's log-probability, and each generated text."""
    flags = f"--include_path . --tasks {','.join(TASKS)} --batch_size 8 --device cpu --log_samples"
    run(folder, f"lm_eval --model {back_end} --model_args {arguments} {flags} --output_path {back_end}")

    def replies(task: str) -> list[Any]:
        (path,) = (folder / back_end).rglob(f"samples_{task}_*")
        return [reply for line in path.read_text().splitlines() for reply in json.loads(line)["filtered_resps"]]

    (path,) = (folder / back_end).rglob("results_*")
    results = json.loads(path.read_text())["results"]
    names = [(name, one["metric"]) for name, task in TASKS.items() for one in task["metric_list"]]
    scores = {metric: results[name][f"{metric},none"] for name, metric in names}
    return scores, [float(logprob) for logprob, _ in replies("local_mc")], replies("local_gen")


def load(folder: Path, url: str, model: str) -> dict[str, int]:
    data = (
        "--data kind=synthetic_text,prompt_tokens=32,output_tokens=8 --data kind=synthetic_image,width=512,height=512"
    )
    run(
        folder,
        f"guidellm run --backend kind=openai_http,target={url},model={model} --tokenizer kind=hf_auto,model=text "
        f"{data} --data-loader kind=pytorch,samples={NUM_IMAGES} --profile kind=synchronous --disable-progress "
        f"--constraint kind=max_requests,count={NUM_IMAGES} --output kind=json,path=guidellm.json",
    )
    return json.loads((folder / "guidellm.json").read_text())["benchmarks"][0]["metrics"]["request_totals"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default=SMOLVLM)
    model = parser.parse_args().model
    with tempfile.TemporaryDirectory() as name:
        write_tasks(folder := Path(name))
        save_text_model(model, folder / "text")
        theirs = evaluate(folder, "hf", "pretrained=text,dtype=float32")
        with servers.serve(model, "--dtype=float32", "--device=cpu", "--speech-to-text=none") as server:
            target = f"model={model},base_url={server.url}/v1/completions,tokenizer=text,max_retries=1"
            ours = evaluate(folder, "local-completions", target)
            totals = load(folder, server.url, model)
    gap = max(abs(one - other) for one, other in zip(ours[1], theirs[1], strict=True))
    num_equal = sum(one == other for one, other in zip(ours[2], theirs[2], strict=True))
    print(f"lm_eval scores: epd {ours[0]}, transformers {theirs[0]}")
    print(f"Largest difference among {len(ours[1])} log-probabilities: {gap:.1e}")
    print(f"Equal generated texts: {num_equal} of {NUM_QUESTIONS}\nguidellm requests: {totals}")
    agree = ours[0] == theirs[0] and gap < LOGPROB_TOLERANCE and num_equal == NUM_QUESTIONS
    return int(not agree or totals["successful"] != NUM_IMAGES)


if __name__ == "__main__":
    raise SystemExit(main())
