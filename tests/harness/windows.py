"""The prompts that attention windows are scored on."""

from harness.models import golden_ids, small_tokenizer

WINDOW = 100


def prompts() -> list[tuple[list[int], int]]:
    """Ids, and how many of them every token attends to: with a system turn, and without."""
    tokenizer = small_tokenizer()
    system = tokenizer.encode("<|im_start|>system\n").ids + golden_ids(270)
    system += tokenizer.encode("<|im_end|>").ids
    return [(system + golden_ids(700), len(system)), (golden_ids(400), 4)]
