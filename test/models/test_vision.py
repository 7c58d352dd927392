import base64
import io
import json
import shutil
from pathlib import Path

import datasets
import numpy as np
import PIL.Image
import pytest
import torch
from transformers import AutoModelForImageTextToText, AutoProcessor

import rlmods
from rlmods import History, Image, InputError, TransformersWrapper, load_rows
from rlmods.cli import main
from rlmods.collectors import Collector, DatasetCollector
from rlmods.envs import ChatEnv, Transform
from rlmods.testing import tiny_policy


def create_image(seed, size=(40, 30)):
    return PIL.Image.fromarray(np.random.default_rng(seed).integers(256, size=(*size[::-1], 3), dtype=np.uint8))


def build_chat(*items):
    content = [
        {"type": "text", "text": item} if isinstance(item, str) else {"type": "image", "image": item} for item in items
    ]
    return [{"role": "user", "content": content}]


def assert_matches_transformers(policy, batch, model_dir):
    """Compare log-probs and gradients with the model's forward pass on the output of its image processor."""
    processor = AutoProcessor.from_pretrained(model_dir)
    weights = [weight for weight in policy.parameters() if weight.requires_grad]
    expected = []
    for row in batch:
        tokens = row["tokens"][row["attention_mask"]][None]
        images = [image.open() for image in row["images"]]
        image_inputs = processor.image_processor([images], return_tensors="pt") if images else {}
        pixel_inputs = {name: value for name, value in image_inputs.items() if "pixel" in name}
        log_probs = policy.model(tokens, **pixel_inputs).logits[0, :-1].log_softmax(-1)
        expected.append(log_probs.gather(1, tokens[0, 1:, None])[row["action_mask"][1 : tokens.shape[1]], 0])
    actual = policy(batch)["log_probs"][batch["action_mask"]]
    results = ([output, *torch.autograd.grad(output.mean(), weights)] for output in (actual, torch.cat(expected)))
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("share_prefixes", [True, False])
def test_rows_with_equal_tokens_and_different_images_share_no_prefix(tiny_vlm, share_prefixes):
    policy = TransformersWrapper.from_pretrained(tiny_vlm, share_prefixes=share_prefixes)
    chats = [
        build_chat(create_image(0), "What?"),
        build_chat(create_image(1), "What?"),
        build_chat("Is", create_image(1), "or", create_image(2, (9, 50))),
        "Hi",
    ]
    batch = policy.generate(chats, samples=2, max_new_tokens=5, seed=0)
    assert policy.path == ("tree" if share_prefixes else "plain")
    prompt = batch["tokens"][0][: batch["action_mask"][0].nonzero()[0]]
    expected_prompts = AutoProcessor.from_pretrained(tiny_vlm).apply_chat_template(
        chats[0], add_generation_prompt=True, tokenize=True
    )
    assert prompt.tolist() == expected_prompts[0] == batch["tokens"][2, : len(prompt)].tolist()
    assert_matches_transformers(policy, batch, tiny_vlm)
    torch.testing.assert_close(batch["log_probs"], batch["sample_log_probs"], atol=1e-4, rtol=0)


def test_an_image_in_a_later_turn(tiny_vlm):
    class ShowImage(Transform):
        def on_turn(self, episode):
            episode["history"].append("user", "And this?", images=[create_image(int(episode["episode_id"]))])

    policy = TransformersWrapper.from_pretrained(tiny_vlm)
    env = ChatEnv([{"prompt": "What?", "image": create_image(9)}], [ShowImage()], max_turns=2)
    batch = next(iter(Collector(env, policy, group_size=3, stop=list("aeiou"))))
    assert [len(images) for images in batch["images"]][-1] == 2
    assert_matches_transformers(policy, batch, tiny_vlm)
    torch.testing.assert_close(batch["log_probs"], batch["sample_log_probs"], atol=1e-4, rtol=0)


def test_supervised_rows_and_micro_batches(tiny_vlm):
    policy = TransformersWrapper.from_pretrained(tiny_vlm)
    rows = [
        {"prompt": "What is it?", "image": create_image(seed % 2), "completion": f"It is {seed}."} for seed in range(4)
    ]
    assert_matches_transformers(policy, next(iter(DatasetCollector(rows, policy))), tiny_vlm)
    unsplit, split = (
        rlmods.train(tiny_vlm, rows, recipe="sft", micro_batch_tokens=limit).metrics[0] for limit in (1000, 10)
    )
    assert [split["loss"], split["grad_norm"]] == pytest.approx([unsplit["loss"], unsplit["grad_norm"]], rel=1e-4)


@pytest.mark.parametrize("options", [{}, {"lora": {"rank": 2}, "kl_coef": 0.1, "max_staleness": 1}])
def test_a_run_saves_its_images_and_a_model_that_transformers_loads(tiny_vlm, options):
    create_image(0).save("a.png")
    options = {"steps": 2, "prompts_per_step": 1, "max_new_tokens": 4, "image_size": 32, "output_dir": "run", **options}
    trainer = rlmods.train(
        tiny_vlm,
        [{"prompt": "What?", "image": "a.png"}],
        reward_fn=lambda completions: [*map(len, completions)],
        **options,
    )
    assert trainer.metrics[0]["mismatch"] < 1e-4 and trainer.metrics[0]["grad_norm"] > 0
    Path("a.png").unlink()
    saved = rlmods.load_batch(Path(shutil.move("run", "moved"), "rollouts", "step-000002.jsonl"))
    assert saved["images"][0] == saved["history"][0].images and saved["images"][0][0].open() == create_image(0)
    assert len(list(Path("moved/rollouts/images").iterdir())) == 1
    assert AutoModelForImageTextToText.from_pretrained("moved/model").config.model_type == "idefics3"
    for subdirectory in {"model", "adapter" if "lora" in options else "model"}:
        loaded = TransformersWrapper.from_pretrained(f"moved/{subdirectory}")
        torch.testing.assert_close(
            loaded(saved.copy())["log_probs"], trainer.policy(saved)["log_probs"], atol=1e-4, rtol=0
        )


def test_all_image_data_formats_give_the_same_chat(tiny_vlm):
    Path("set").mkdir()
    create_image(0).save("set/é.png")
    data = Path("set/é.png").read_bytes()
    uri = "data:image/png;base64," + base64.b64encode(data).decode()
    text = {"type": "text", "text": "What?"}
    rows = [
        {"prompt": "What?", "image": "é.png"},
        {"prompt": "<image>What?", "images": ["é.png"]},
        {"prompt": [{"role": "user", "content": [{"type": "image"}, text]}], "images": [uri]},
        {"prompt": [{"role": "user", "content": [{"type": "image", "path": "é.png"}, text]}]},
        {"prompt": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": uri}}, text]}]},
    ]
    Path("set/a.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    Path("set/a.csv").write_text("Prompt;Image\r\nWhat?;é.png\r\n", encoding="utf-8-sig")
    dataset = datasets.Dataset.from_list([{"prompt": "What?", "image": {"bytes": data}}]).cast_column(
        "image", datasets.Image()
    )
    dataset.to_parquet("set/a.parquet")
    main(["prepare", "set/a.jsonl", "prepared.parquet", f"model={tiny_vlm}"])
    loaded_rows = [
        row
        for source in ("set/a.jsonl", "set/a.csv", "set/a.parquet", "prepared.parquet", dataset)
        for row in load_rows(source)
    ]
    assert [History(row["prompt"]) for row in loaded_rows] == [History(build_chat(data, "What?"))] * 13


def test_exif_orientation_alpha_and_bit_depth_are_normalized():
    tags = PIL.Image.Exif()
    tags[0x0112] = 6  # Orientation: rotated by 90 degrees.
    file = io.BytesIO()
    create_image(0).save(file, "JPEG", exif=tags)
    assert Image(file.getvalue()).size == Image(file.getvalue()).open().size == (30, 40)
    assert Image(PIL.Image.new("RGBA", (2, 2))).open().getpixel((0, 0)) == (255, 255, 255)
    assert Image(PIL.Image.new("I;16", (2, 2), 2**15)).open().getpixel((0, 0)) == (128, 128, 128)


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"image": "absent.png"}, "absent.png.*cannot be read"),
        ({"image": b"not an image"}, "cannot be read"),
        ({"image": PIL.Image.new("1", (9000, 9000))}, "over 64,000,000 pixels"),
        ({"image": "https://example.invalid/a.png"}, "not downloaded"),
        ({"prompt": "<image> or <image>?", "image": create_image(0)}, "2 image placeholders, but the row has 1"),
    ],
)
def test_an_invalid_image_is_rejected_before_sampling(tiny_vlm, row, cause):
    with pytest.raises(InputError, match=f"(?i)row 2.*{cause}"):
        Collector(ChatEnv(["Fine", {"prompt": "What?"} | row]), TransformersWrapper.from_pretrained(tiny_vlm))


def test_a_text_model_rejects_images():
    with pytest.raises(InputError, match="row 1: The chat has an image, which this model cannot read"):
        Collector(ChatEnv([{"prompt": "What?", "image": create_image(0)}]), tiny_policy())


def test_pretrained_smolvlm_distinguishes_images():
    name = "HuggingFaceTB/SmolVLM-256M-Instruct"
    processor = AutoProcessor.from_pretrained(name, size={"longest_edge": 512})
    policy = TransformersWrapper(AutoModelForImageTextToText.from_pretrained(name), processor)
    chats = [build_chat(PIL.Image.new("RGB", (64, 64), colour), "What colour is this?") for colour in ("red", "blue")]
    batch = policy.generate(chats, max_new_tokens=12, temperature=0)
    assert "red" in batch["history"][0].completion.lower() and "blue" in batch["history"][1].completion.lower()
    with torch.no_grad():
        torch.testing.assert_close(policy(batch)["log_probs"], batch["sample_log_probs"], atol=1e-4, rtol=0)
