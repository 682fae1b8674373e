"""What a training starts from: its models, checked from their headers, and their place on the devices."""

from collections.abc import Sequence, Set

import jax

from conversion import hosts
from conversion.errors import InputError
from conversion.names import Tree
from conversion.reader import Checkpoint
from conversion.source import FUSION_FOLDER, IGVLM_FOLDER, Source, locate
from frism_jax import progress
from frism_jax.cache import digest
from frism_jax.data.example import Example
from frism_jax.methods.igvlm.adapter import IGVLMAdapter, modulated_blocks
from frism_jax.methods.igvlm.files import StoredAdapter
from frism_jax.methods.igvlm.initialization import initial_adapter_params
from frism_jax.methods.igvlm.text_encoder import TextModel
from frism_jax.methods.loading import load_model
from frism_jax.models.assembly import Assembled, assembled_source
from frism_jax.models.loading import identify, plan_model
from frism_jax.models.model import Model
from frism_jax.models.placement import place
from frism_jax.models.soft_prompt import SoftPrompt, read_soft_prompt
from frism_jax.parallel.device_memory import bytes_per_device, check_devices
from frism_jax.parallel.mesh import all_devices, checked_shape
from frism_jax.parallel.sharding import shard
from frism_jax.processing.chat import Chat
from frism_jax.recipes import TrainRecipe
from frism_jax.recipes.training import IGVLM_KEYS
from frism_jax.training.tuning import cast


class InitialModel:
    """Building it reads only configs. `given` are the keys that the user set."""

    def __init__(self, stages: Sequence[TrainRecipe], given: Set[str]) -> None:
        self._settings = own = stages[0]
        self._tunes_all = any(stage.llm_tuning == "full" and stage.steps != 0 for stage in stages)
        for stage in stages if own.mesh else ():
            checked_shape(own.mesh, len(all_devices()), stage.batch_size, stage.accumulate)  # type: ignore[arg-type]
        named = {key: name for key in ("vlm", "vision_tower", "llm", "adapter") if (name := getattr(own, key))}
        self.sources: dict[str, Source] = hosts.run_on_all(lambda: {key: locate(name) for key, name in named.items()})
        self._source = self.sources.get("vlm") or assembled_source(self.sources["vision_tower"], self.sources["llm"])
        if own.llm and not any(stage.train_projector for stage in stages):
            raise InputError("A fresh projector must be trained. Set train_projector: true.")
        family, config = identify(self._source)
        if FUSION_FOLDER in self._source.attached:
            raise InputError(f"{self._source.name} is a fused model, which cannot be trained. Train its members.")
        if not config.vision and (own.method != "finetune" or any(s.tower_tuning != "frozen" for s in stages)):
            raise InputError(f"{self._source.name} reads no images. Name a VLM, or give a vision_tower and an llm.")
        if not (config.vision or own.prefix or own.postfix) and any(stage.llm_tuning == "frozen" for stage in stages):
            raise InputError(f"{self._source.name} has no projector, so nothing would train. Set llm_tuning.")
        least = min(stages, key=lambda stage: stage.batch_size // stage.accumulate)
        self._placement = place(own, config, least.batch_size, least.accumulate)
        self.chat = Chat(self._source, family, config)

        self._soft = read_soft_prompt(self._source, config.decoder.width)
        if self._soft and self._soft.counts != (own.prefix, own.postfix):
            before, after = self._soft.counts
            raise InputError(f"{self._source.name} has a soft prompt. Set prefix: {before} and postfix: {after}.")

        holder = self.sources.get("adapter", self._source)
        self._stored = StoredAdapter(holder) if own.adapter or IGVLM_FOLDER in holder.attached else None
        self._guide = None
        if stored := self._stored:
            for key in IGVLM_KEYS:
                if key in given and getattr(own, key) != (kept := getattr(stored.options, key)):
                    raise InputError(f"The adapter in {holder.name} has {key}: {kept}. Keep that.")
            if "text_encoder" in given:
                progress.warn(f"text_encoder has no effect: the adapter in {holder.name} has its own.")
            self._guide = IGVLMAdapter({}, {}, stored.text, stored.options)
        elif own.method == "igvlm":
            self.sources["text_encoder"] = hosts.run_on_all(lambda: locate(own.text_encoder))
            self._guide = IGVLMAdapter({}, {}, TextModel.at(self.sources["text_encoder"]), own.guide_options)
        elif idle := [key for key in (*IGVLM_KEYS, "text_encoder") if key in given]:
            progress.warn(f"These keys have no effect on a fine-tuning: {', '.join(idle)}.")
        if self._guide and config.vision:
            modulated_blocks(family.module(config), self._guide.options)

    def plan(self) -> Model:
        """The model as shapes. This downloads the weights, and checks their headers."""
        if "vlm" in self.sources:
            checkpoint = Checkpoint(self._source)
        else:
            tower, llm = (Checkpoint(self.sources[key]) for key in ("vision_tower", "llm"))
            checkpoint = Assembled(self._source, tower, llm, self._settings.seed)
        plan, own = plan_model(checkpoint, *self._placement), self._settings
        hosts.run_on_all(lambda: self._check_fit(plan))
        soft = self._soft or SoftPrompt.drawn(checkpoint, plan.table, own.prefix, own.postfix, own.seed)
        self._plan = plan.replace(guide=self._guide, soft=soft)
        if self._stored:
            self._stored.check_fit(checkpoint, self._plan.table)
        if self._guide:
            self._guide.text.table()
        return self._plan

    def _check_fit(self, plan: Model) -> None:
        """A decoder that is fully tuned has a gradient and Adam's two moments, in float32."""
        held = bytes_per_device(plan.params, plan.mesh)
        if self._tunes_all:
            decoder = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, "float32"), plan.params["decoder"])
            held += 3 * bytes_per_device({"decoder": decoder}, plan.mesh)
        check_devices(plan.mesh, held, "This training", "Use more devices, or tune less; frism plan tells what fits.")

    def load(self, examples: Sequence[Example]) -> tuple[Model, Tree | None]:
        """After `plan`: the model, and its guide's parameters in float32."""
        model = load_model(self._plan.checkpoint, *self._placement)
        model = model.replace(soft=self._plan.soft)
        if not self._guide:
            return model, None
        guide = self._guide.replace(text_params=self._guide.text.load(model.mesh, model.dtype.name))
        if self._stored:
            steering = self._stored.read(model.module)
        else:
            steering = initial_adapter_params(model.module, guide, [e.question for e in examples], self._settings.seed)
        steering = shard(steering, model.mesh)
        return model.replace(guide=guide.replace(params=cast(steering, model.dtype))), steering

    def fingerprint(self) -> str:
        adapter = self._settings.adapter and Checkpoint(self.sources["adapter"]).fingerprint
        return digest(self._plan.fingerprint, adapter, self._guide and self._guide.text.checkpoint.fingerprint)
