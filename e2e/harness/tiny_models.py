"""Makes two-layer models with random weights, which start and answer quickly on a CPU.

Usage, with an engine's own Python: tiny_models.py TOKENIZER FOLDER
"""

import json
import sys
from pathlib import Path

import torch
import transformers
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file

WIDTH, ADAPTER_RANK = 128, 8
# 49 patches, so that an image ends in the middle of a block.
IMAGE_PIXELS, PATCH_PIXELS = 56, 8
TOKENIZER_FILES = ["tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"]


def text_config(vocab_size):
    return transformers.LlamaConfig(
        vocab_size=vocab_size,
        hidden_size=WIDTH,
        intermediate_size=2 * WIDTH,
        num_hidden_layers=2,
        num_attention_heads=2,
        num_key_value_heads=1,
        max_position_embeddings=65_536,
    )


def make_text(tokenizer, folder, is_brief=False):
    model = transformers.LlamaForCausalLM(text_config(49_152))
    if is_brief:
        _answer_in_one_word(model, transformers.AutoTokenizer.from_pretrained(tokenizer))
    model.save_pretrained(folder)
    for name in TOKENIZER_FILES:
        (folder / name).write_bytes((tokenizer / name).read_bytes())


@torch.no_grad()
def _answer_in_one_word(model, tokenizer):
    """Random weights never end an answer. These say "Yes" after any token, and end after that."""
    (word,) = tokenizer.encode("Yes", add_special_tokens=False)
    embeddings, head = model.model.embed_tokens.weight, model.lm_head.weight
    embeddings[:, :2] = torch.tensor([10.0, 0.0])
    embeddings[word, :2] = torch.tensor([0.0, 10.0])
    head[word, 0] = head[tokenizer.eos_token_id, 1] = 10.0


def make_adapter(folder):
    """Strong enough to change the first token of any answer."""
    folder.mkdir()
    config = {"peft_type": "LORA", "r": ADAPTER_RANK, "lora_alpha": ADAPTER_RANK, "bias": "none"}
    (folder / "adapter_config.json").write_text(json.dumps(config | {"target_modules": ["o_proj"]}))
    name = "base_model.model.model.layers.0.self_attn.o_proj.lora_{}.weight"
    shapes = {"A": (ADAPTER_RANK, WIDTH), "B": (WIDTH, ADAPTER_RANK)}
    weights = {name.format(side): torch.randn(shape) for side, shape in shapes.items()}
    save_file(weights, folder / "adapter_model.safetensors")


def make_vision(source, folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    tokenizer.add_special_tokens({"additional_special_tokens": ["<image>"]})
    vision = transformers.CLIPVisionConfig(
        hidden_size=WIDTH,
        intermediate_size=WIDTH,
        num_hidden_layers=2,
        num_attention_heads=2,
        image_size=IMAGE_PIXELS,
        patch_size=PATCH_PIXELS,
    )
    image_id = tokenizer.convert_tokens_to_ids("<image>")
    config = transformers.LlavaConfig(
        vision_config=vision, text_config=text_config(49_216), image_token_index=image_id
    )
    transformers.LlavaForConditionalGeneration(config).save_pretrained(folder)
    _name_as_published(folder / "model.safetensors")
    size = {"height": IMAGE_PIXELS, "width": IMAGE_PIXELS}
    images = transformers.CLIPImageProcessor(size={"shortest_edge": IMAGE_PIXELS}, crop_size=size)
    transformers.LlavaProcessor(
        images,
        tokenizer,
        patch_size=PATCH_PIXELS,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
    ).save_pretrained(folder)


def _name_as_published(file):
    """Transformers 5 leaves a level out of the vision tower's names, and vLLM needs it."""
    weights = {
        name.replace("vision_tower.", "vision_tower.vision_model."): weight.clone()
        for name, weight in load_file(file).items()
    }
    save_file(weights, file, {"format": "pt"})


def main(model_id, destination):
    torch.manual_seed(0)
    tokenizer = Path(snapshot_download(model_id, allow_patterns=TOKENIZER_FILES))
    folder = Path(f"{destination}.partial")
    make_text(tokenizer, folder / "text")
    make_text(tokenizer, folder / "brief", is_brief=True)
    make_vision(tokenizer, folder / "vision")
    make_adapter(folder / "adapter")
    folder.rename(destination)


if __name__ == "__main__":
    main(*sys.argv[1:])
