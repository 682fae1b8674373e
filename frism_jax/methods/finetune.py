"""Plain supervised fine-tuning: the next-token loss on the answers of conversations or questions."""

from frism_jax.data.example import Example
from frism_jax.data.training_examples import read_training_examples
from frism_jax.recipes.training import TrainRecipe
from frism_jax.training.method import TrainingMethod


class FineTuning(TrainingMethod):
    """Trains the parts that the recipe names, and adds none. It also works on a language model."""

    needs_vision = False

    def read_examples(self, stage: TrainRecipe) -> list[Example]:
        """Returns one example for each answer in the stage's data."""
        return read_training_examples(stage)
