"""The jobs in PyTorch and transformers, for a SmolVLM."""

import json
import random
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import transformers
import typer
from PIL import Image

from benchmarks.pytorch import shared

app = typer.Typer()
_ROWS_AT_ONCE = 16
Row = dict[str, Any]


def _load(vlm: str, dtype: str) -> Any:
    return transformers.AutoModelForImageTextToText.from_pretrained(vlm, dtype=dtype).requires_grad_(False)


def _rows(data: Path) -> list[Row]:
    return [json.loads(line) for line in data.read_text().splitlines()]


def _inputs(processor: Any, rows: Sequence[Row], side: str) -> Any:
    turns = [
        [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": row["question"]}]}] for row in rows
    ]
    texts = [processor.apply_chat_template(own, add_generation_prompt=True) for own in turns]
    images = [[Image.open(row["image"]).convert("RGB")] for row in rows]
    return processor(
        text=texts, images=images, do_image_splitting=False, padding=True, padding_side=side, return_tensors="pt"
    )


def _replies(model: Any, processor: Any, rows: Sequence[Row], limit: int) -> Iterator[list[int]]:
    stop = torch.tensor(model.generation_config.eos_token_id).reshape(-1).tolist()
    for start in range(0, len(rows), _ROWS_AT_ONCE):
        inputs = _inputs(processor, rows[start : start + _ROWS_AT_ONCE], "left").to(model.dtype)
        made = model.generate(**inputs, max_new_tokens=limit, do_sample=False)
        for tokens in made[:, inputs["input_ids"].shape[1] :].tolist():
            yield tokens[: next((place + 1 for place, token in enumerate(tokens) if token in stop), limit)]


def _svd(matrix: Any) -> tuple[Any, Any, Any]:
    """LAPACK is faster on a tall matrix."""
    if matrix.shape[0] >= matrix.shape[1]:
        return torch.linalg.svd(matrix, full_matrices=False)
    u, s, vt = _svd(matrix.T)
    return vt.T, s, u.T


class Gated(torch.nn.Module):
    """With `is_teacher` it is the plain layer, so that the teacher needs no second copy of the model."""

    is_teacher = False

    def __init__(self, plain: Any, delta: Any) -> None:
        super().__init__()
        u, self.values, vt = _svd(delta)
        self.plain, self.u, self.vt = plain, u.to(plain.weight.dtype), vt.to(plain.weight.dtype)
        self.logits = torch.nn.Parameter(torch.zeros_like(self.values))

    def gated(self) -> Any:
        return self.logits.sigmoid() * self.values

    def forward(self, x: Any) -> Any:
        return self.plain(x) if self.is_teacher else self.plain(x) + (x @ self.vt.T * self.gated().to(x)) @ self.u.T


def _answer_kl(model: Any, processor: Any, rows: Sequence[Row]) -> Any:
    """The images pass through the tower once for both teacher and student, and logits are taken at answers alone."""
    inputs = _inputs(processor, rows, "right").to(model.dtype)
    prompts = [ids[mask == 1] for ids, mask in zip(inputs["input_ids"], inputs["attention_mask"], strict=True)]
    whole = [torch.cat([ids, ids.new_tensor(row["reply"][:-1])]) for ids, row in zip(prompts, rows, strict=True)]
    token_ids = torch.nn.utils.rnn.pad_sequence(whole, batch_first=True)
    counted = torch.zeros_like(token_ids, dtype=torch.bool)
    for marks, prompt, own in zip(counted, prompts, whole, strict=True):
        marks[len(prompt) - 1 : len(own)] = True
    with torch.no_grad():
        Gated.is_teacher = True
        teacher = model.model(token_ids, pixel_values=inputs["pixel_values"], use_cache=False)
        Gated.is_teacher = False
    student = model.model(token_ids, mm_encoder_outputs={"image": teacher.image_outputs}, use_cache=False)
    assert student.image_outputs, "transformers ignores a keyword that it does not know."
    log_p, log_q = (model.lm_head(own.last_hidden_state[counted]).float().log_softmax(-1) for own in (teacher, student))
    return (log_p.exp() * (log_p - log_q)).sum(-1).mean()


@app.command()
def frism(vlm: str, donor: str, base: str, data: Path, out: Path, steps: int, batch_size: int, dtype: str) -> None:
    model, processor, rows = _load(vlm, dtype), transformers.AutoProcessor.from_pretrained(vlm), _rows(data)
    for row, reply in zip(rows, _replies(model, processor, rows, shared.ANSWER_TOKENS), strict=True):
        row["reply"] = reply
    tuned, start = (transformers.AutoModel.from_pretrained(name).state_dict() for name in (donor, base))
    decoder, layers = model.model.text_model, {}
    for name, plain in list(decoder.named_modules()):
        if name.endswith("_proj"):
            layers[name] = Gated(plain, tuned[f"{name}.weight"].float() - start[f"{name}.weight"].float())
            decoder.set_submodule(name, layers[name])
    del tuned, start
    optimizer = torch.optim.Adam([own.logits for own in layers.values()], shared.RATE, eps=1e-12)
    whole, rng = sum(own.values.square().sum() for own in layers.values()), random.Random(0)
    for _ in range(steps):
        kl = _answer_kl(model, processor, rng.sample(rows, batch_size))
        energy = sum(own.gated().square().sum() for own in layers.values()) / whole
        optimizer.zero_grad()
        (kl - shared.ALPHA * energy).backward()
        optimizer.step()
    with torch.no_grad():
        for name, own in layers.items():
            own.plain.weight += (own.u.float() * own.gated()) @ own.vt.float()
            decoder.set_submodule(name, own.plain)
    model.to(torch.bfloat16).save_pretrained(out)
    processor.save_pretrained(out)
    print(json.dumps({"energy": float(energy)}))


@app.command()
def answer(vlm: str, data: Path, dtype: str) -> None:
    processor = transformers.AutoProcessor.from_pretrained(vlm)
    print(json.dumps({"replies": list(_replies(_load(vlm, dtype), processor, _rows(data), shared.REPLY_TOKENS))}))


@app.command()
def decompose(width: int) -> None:
    print(shared.time_block(width, lambda delta: _svd(torch.from_numpy(delta))[1]))


@app.command()
def decode(vlm: str, rows: int, dtype: str) -> None:
    model, count = _load(vlm, dtype), shared.NEW_TOKENS
    token_ids = torch.from_numpy(shared.prompt_ids(rows, model.config.text_config.vocab_size)).long()

    def generate(tick: Any) -> None:
        clock = SimpleNamespace(put=lambda tokens: tick(), end=lambda: None)
        model.generate(token_ids, min_new_tokens=count, max_new_tokens=count, do_sample=False, streamer=clock)

    print(shared.time_tokens(generate))


if __name__ == "__main__":
    app()
