"""The jobs in PyTorch and transformers, for a SmolVLM. Each prints JSON."""

import json
import random
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import transformers
import typer
from jaxtyping import Float
from PIL import Image
from torch import Tensor

from benchmarks.pytorch import shared

app = typer.Typer()
_GENERATION_BATCH_SIZE = 16

Row = dict[str, Any]
"""An example with an `image` path and a `question`. For training it also has the token ids of the VLM's `reply`."""


def _load_frozen(vlm: str, dtype: str) -> Any:
    return transformers.AutoModelForImageTextToText.from_pretrained(vlm, dtype=dtype).requires_grad_(False)


def _read_rows(path: Path) -> list[Row]:
    return [json.loads(line) for line in path.read_text().splitlines()]


def _encode(processor: Any, rows: Sequence[Row], padding_side: str) -> Any:
    """Returns the model's inputs for a batch of questions, with one tile per image."""
    texts = []
    for row in rows:
        turn = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": row["question"]}]}
        texts.append(processor.apply_chat_template([turn], add_generation_prompt=True))
    images = [[Image.open(row["image"]).convert("RGB")] for row in rows]
    return processor(
        text=texts,
        images=images,
        do_image_splitting=False,
        padding=True,
        padding_side=padding_side,
        return_tensors="pt",
    )


def _generate_replies(model: Any, processor: Any, rows: Sequence[Row], max_new_tokens: int) -> Iterator[list[int]]:
    """Yields the token ids of the greedy reply to each row."""
    stop_tokens = torch.tensor(model.generation_config.eos_token_id).reshape(-1).tolist()  # It is an id or a list.
    for start in range(0, len(rows), _GENERATION_BATCH_SIZE):
        inputs = _encode(processor, rows[start : start + _GENERATION_BATCH_SIZE], "left").to(model.dtype)
        sequences = model.generate(**inputs, max_new_tokens=max_new_tokens, do_sample=False)
        prompt_length = inputs["input_ids"].shape[1]
        for reply in sequences[:, prompt_length:].tolist():
            yield _without_padding(reply, stop_tokens)


def _without_padding(reply: list[int], stop_tokens: Collection[int]) -> list[int]:
    """Returns the reply up to and including its first stop token."""
    for index, token in enumerate(reply):
        if token in stop_tokens:
            return reply[: index + 1]
    return reply


def _svd(
    matrix: Float[Tensor, "rows columns"],
) -> tuple[Float[Tensor, "rows rank"], Float[Tensor, " rank"], Float[Tensor, "rank columns"]]:
    """Returns the thin SVD as `u, s, vt`. A wide matrix is transposed first, since LAPACK is faster on a tall one."""
    if matrix.shape[0] >= matrix.shape[1]:
        return torch.linalg.svd(matrix, full_matrices=False)
    u, s, vt = _svd(matrix.T)
    return vt.T, s, u.T


class GatedLinear(torch.nn.Module):
    """A frozen linear layer plus `U diag(sigmoid(logits) · s) Vᵀ`, where `U diag(s) Vᵀ` is the delta."""

    is_teacher = False
    """While this is set on the class, all layers leave out their deltas. So the teacher needs no second model."""

    def __init__(self, linear: torch.nn.Linear, delta: Float[Tensor, "outputs inputs"]) -> None:
        super().__init__()
        u, s, vt = _svd(delta)
        self.linear = linear
        self.u = u.to(linear.weight.dtype)
        self.s = s
        self.vt = vt.to(linear.weight.dtype)
        self.logits = torch.nn.Parameter(torch.zeros_like(s))

    def gated_values(self) -> Float[Tensor, " rank"]:
        """Returns the singular values times their gates."""
        return self.logits.sigmoid() * self.s

    def forward(self, x: Float[Tensor, "*batch inputs"]) -> Float[Tensor, "*batch outputs"]:
        """Applies the layer and the gated delta, without forming the merged matrix."""
        if self.is_teacher:
            return self.linear(x)
        return self.linear(x) + (x @ self.vt.T * self.gated_values().to(x)) @ self.u.T

    @torch.no_grad()
    def fold(self) -> torch.nn.Linear:
        """Adds the gated delta to the linear layer's weight in place, and returns that layer."""
        self.linear.weight += (self.u.float() * self.gated_values()) @ self.vt.float()
        return self.linear


def _add_gates(decoder: Any, donor: str, base: str) -> dict[str, GatedLinear]:
    """Replaces each projection of the decoder with a `GatedLinear` for `donor - base`, and returns those by name."""
    donor_weights = transformers.AutoModel.from_pretrained(donor).state_dict()
    base_weights = transformers.AutoModel.from_pretrained(base).state_dict()
    layers = {}
    for name, module in list(decoder.named_modules()):
        if name.endswith("_proj"):
            delta = donor_weights[f"{name}.weight"].float() - base_weights[f"{name}.weight"].float()
            layers[name] = GatedLinear(module, delta)
            decoder.set_submodule(name, layers[name])
    return layers


def _answer_kl(model: Any, processor: Any, rows: Sequence[Row]) -> Float[Tensor, ""]:
    """Returns KL(teacher ‖ student) per token of the rows' replies.

    The vision tower runs once for both models, and logits are computed only where a reply's token is predicted.
    """
    inputs = _encode(processor, rows, "right").to(model.dtype)
    prompts = [ids[mask == 1] for ids, mask in zip(inputs["input_ids"], inputs["attention_mask"], strict=True)]
    sequences = [
        torch.cat([prompt, prompt.new_tensor(row["reply"][:-1])]) for prompt, row in zip(prompts, rows, strict=True)
    ]
    token_ids = torch.nn.utils.rnn.pad_sequence(sequences, batch_first=True)
    predicts_reply = torch.zeros_like(token_ids, dtype=torch.bool)
    for index, (prompt, sequence) in enumerate(zip(prompts, sequences, strict=True)):
        predicts_reply[index, len(prompt) - 1 : len(sequence)] = True

    with torch.no_grad():
        GatedLinear.is_teacher = True
        teacher = model.model(token_ids, pixel_values=inputs["pixel_values"], use_cache=False)
        GatedLinear.is_teacher = False
    student = model.model(token_ids, mm_encoder_outputs={"image": teacher.image_outputs}, use_cache=False)
    if not student.image_outputs:  # transformers ignores a keyword that it does not know.
        raise RuntimeError("The student saw no images. Install a transformers that takes mm_encoder_outputs.")

    teacher_log_probs = model.lm_head(teacher.last_hidden_state[predicts_reply]).float().log_softmax(-1)
    student_log_probs = model.lm_head(student.last_hidden_state[predicts_reply]).float().log_softmax(-1)
    return (teacher_log_probs.exp() * (teacher_log_probs - student_log_probs)).sum(-1).mean()


def _train_gates(
    model: Any, processor: Any, layers: Mapping[str, GatedLinear], rows: Sequence[Row], steps: int, batch_size: int
) -> float:
    """Minimises `KL - alpha · energy` by the gates, and returns the energy that the last step measured."""
    optimizer = torch.optim.Adam([layer.logits for layer in layers.values()], shared.FRISM_LEARNING_RATE, eps=1e-12)
    total_energy = sum(layer.s.square().sum() for layer in layers.values())
    rng = random.Random(0)
    for _ in range(steps):
        kl = _answer_kl(model, processor, rng.sample(rows, batch_size))
        energy = sum(layer.gated_values().square().sum() for layer in layers.values()) / total_energy
        loss = kl - shared.FRISM_ALPHA * energy
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return float(energy)


@app.command()
def frism(vlm: str, donor: str, base: str, data: Path, out: Path, steps: int, batch_size: int, dtype: str) -> None:
    """Merges with FRISM as the paper describes it, running the vision tower and the teacher at every step."""
    model = _load_frozen(vlm, dtype)
    processor = transformers.AutoProcessor.from_pretrained(vlm)
    rows = _read_rows(data)
    replies = _generate_replies(model, processor, rows, shared.FRISM_MAX_ANSWER_TOKENS)
    for row, reply in zip(rows, replies, strict=True):
        row["reply"] = reply

    decoder = model.model.text_model
    layers = _add_gates(decoder, donor, base)
    energy = _train_gates(model, processor, layers, rows, steps, batch_size)

    for name, layer in layers.items():
        decoder.set_submodule(name, layer.fold())
    model.to(torch.bfloat16).save_pretrained(out)
    processor.save_pretrained(out)
    print(json.dumps({"energy": energy}))


@app.command()
def answer(vlm: str, data: Path, dtype: str) -> None:
    """Answers each question of DATA, and prints the token ids of the replies."""
    processor = transformers.AutoProcessor.from_pretrained(vlm)
    model = _load_frozen(vlm, dtype)
    replies = _generate_replies(model, processor, _read_rows(data), shared.EVAL_MAX_REPLY_TOKENS)
    print(json.dumps({"replies": list(replies)}))


@app.command()
def decompose(width: int) -> None:
    """Times the SVD of a block's matrices."""

    def singular_values(delta: shared.Matrix) -> Float[Tensor, " rank"]:
        _, s, _ = _svd(torch.from_numpy(delta))
        return s

    print(json.dumps(shared.time_decomposition(width, singular_values)))


@app.command()
def decode(vlm: str, rows: int, dtype: str) -> None:
    """Times a step of greedy decoding, for a batch of ROWS random prompts."""
    model = _load_frozen(vlm, dtype)
    token_ids = torch.from_numpy(shared.random_prompts(rows, model.config.text_config.vocab_size)).long()
    limits = {"min_new_tokens": shared.DECODE_NEW_TOKENS, "max_new_tokens": shared.DECODE_NEW_TOKENS}

    def generate(on_step: shared.OnStep) -> None:
        streamer = SimpleNamespace(put=lambda tokens: on_step(), end=lambda: None)
        model.generate(token_ids, do_sample=False, streamer=streamer, **limits)

    print(json.dumps(shared.time_decoding(generate)))


if __name__ == "__main__":
    app()
