"""Whether `frism eval` and a transformers loop reply alike on easy-vqa. Needs torch and `pip install easy-vqa`."""

import json
from pathlib import Path
from typing import Any

import torch
import transformers
import typer
from PIL import Image

import frism_jax
from benchmarks.study.items import easy_vqa_rows, write_rows
from frism_jax.recipes import DemoRecipe


def main(work: Path, model: str = DemoRecipe.vlm, count: int = 200, max_new_tokens: int = 16) -> None:
    """Both sides are float32 and greedy, with one tile an image."""
    work.mkdir(parents=True, exist_ok=True)
    rows = easy_vqa_rows("test", count)
    keys: dict[str, Any] = {"hide_choices": True, "split_images": False, "max_new_tokens": max_new_tokens}
    result = frism_jax.eval(
        model, data=write_rows(work / "easy-vqa.jsonl", rows), out=work / "ours", overwrite=True, **keys
    )
    ours = [json.loads(line)["token_ids"] for line in (work / "ours/predictions.jsonl").read_text().splitlines()]
    processor = transformers.AutoProcessor.from_pretrained(model)
    theirs = transformers.AutoModelForImageTextToText.from_pretrained(model, dtype=torch.float32)
    same = 0
    for row, own in zip(rows, ours, strict=True):
        turn = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": row["question"]}]}
        text, image = processor.apply_chat_template([turn], add_generation_prompt=True), Image.open(row["image"])
        inputs = processor(text=[text], images=[[image.convert("RGB")]], do_image_splitting=False, return_tensors="pt")
        made = theirs.generate(
            **inputs, max_new_tokens=max_new_tokens, do_sample=False, output_scores=True, return_dict_in_generate=True
        )
        tokens = made.sequences[0, inputs["input_ids"].shape[1] :].tolist()
        if (at := next((n for n, (a, b) in enumerate(zip(own, tokens, strict=False)) if a != b), None)) is None:
            same += own == tokens
        else:
            gap = float(made.scores[at][0, tokens[at]] - made.scores[at][0, own[at]])
            print(f"{row['image']}, '{row['question']}': token {at} differs, by {gap:.1e} in transformers' logits.")
    print(f"{same} of {len(rows)} replies are the same. The accuracy is {result['accuracy']:.1%}.")


if __name__ == "__main__":
    typer.run(main)
