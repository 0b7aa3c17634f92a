"""Labelled steps for tiny models, and a plain reading of a PRM."""

import random

import torch
import transformers

from tests.support import plain, tiny

# The tiny vocabulary has no + or -.
PRM = ("train.algorithm=prm", "train.good_token=y", "train.bad_token=n", "train.step_marker=.")
LABELLED = (*PRM, "generate=null", "score=null", "data.train=steps.jsonl", "data.prompts_per_iteration=null")


def write_steps(project, count=60):
    """A step is bad if it has no vowel, which is as likely at any position."""
    draw, rows = random.Random(0), []
    for _ in range(count):
        labels = [draw.random() < 0.7 for _ in range(draw.randint(2, 4))]
        steps = ["".join(draw.choices("eiou" if good else "cdfg", k=draw.randint(1, 3))) for good in labels]
        rows.append({"prompt": "".join(draw.choices("hjklm", k=4)), "completions": steps, "labels": labels})
    project.write_rows("steps.jsonl", rows)
    return rows


def save_encoder(folder, name="bert", **changes):
    return tiny.save_model(folder, name, auto_class=transformers.AutoModelForMaskedLM, **changes)


def plain_odds(model, question, steps):
    """Each step's log-odds, from its own prefix alone. `model` is a decoder or a token classifier."""
    is_encoder = "TokenClassification" in type(model).__name__
    found, tokens = [], tiny.ids("<bos>", *question, *(["<eos>"] if is_encoder else " \n\n"))
    for step in steps:
        tokens = tokens + tiny.make_tokenizer().encode(step, add_special_tokens=False) + tiny.ids(".")
        logits = model(torch.tensor([tokens])).logits[0, -1]
        bad, good = logits if is_encoder else logits[tiny.ids("n", "y")]
        found.append(good - bad)
    return torch.stack(found)


def load_prm(folder, is_encoder):
    return (
        transformers.AutoModelForTokenClassification.from_pretrained(folder).eval()
        if is_encoder
        else plain.load(folder)
    )
