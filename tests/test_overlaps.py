"""Tensors of which models share a part."""

import io
import json

import pytest
import torch

import ckpt_fast as cf
from tests.helpers import assert_identical, files_in, load, notes_of, save_model, state
from tests.tiny_models import llama, load_causal, logits

pytestmark = pytest.mark.filterwarnings("ignore::ckpt_fast.CheckpointWarning")


def unet(seed, channels):
    from diffusers import UNet2DModel

    torch.manual_seed(seed)
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"]}
    return UNet2DModel(8, channels, 4, block_out_channels=[8], norm_num_groups=2, **blocks)


@pytest.mark.parametrize("method", ["task_arithmetic", "ties"])
def test_an_inpainting_model_keeps_its_own_channels(method, tmp_path, device):
    def merged(base, *models, **like):
        return cf.merge(method, models, base, weight=0.7, density=0.5, **like)

    base, custom, inpainting = unet(0, 4), unet(1, 4), unet(2, 9)
    own = {name: tensor.clone() for name, tensor in inpainting.state_dict().items()}
    narrow = {**own, "conv_in.weight": own["conv_in.weight"][:, :4]}
    expected = merged(base, custom, narrow).state_dict()
    expected["conv_in.weight"] = torch.cat(
        [expected["conv_in.weight"], own["conv_in.weight"][:, 4:]], 1
    )
    blend = merged(base, custom, inpainting, like=inpainting)
    assert "4 of the 9 input channels" in "".join(blend.notes)
    blend.save(tmp_path / "out", device=device)
    assert_identical(type(base).from_pretrained(tmp_path / "out").state_dict(), expected)
    assert_identical(cf.copy(blend).state_dict(), expected)
    target = unet(3, 9).to(device, memory_format=torch.channels_last)
    for write in (blend.into, cf.Curve([base, blend], like=blend).bind):
        if slider := write(target):
            slider.set(1)
            slider.check()
        assert_identical(target.state_dict(), expected)
    blend.into(inpainting)
    assert_identical(inpainting.state_dict(), expected)


@pytest.mark.parametrize(
    "shapes",
    [
        lambda n: {"up.weight": (n, 4), "down.weight": (4, n)},
        lambda n: {"pos_embed": (1, n, 4)},
        lambda n: {f"{i}.to_k.weight": (4, n) for i in range(3)},
        lambda n: {"classifier.weight": (n, 4)},
        lambda n: {"fc.weight": (4, n)},
    ],
)
def test_other_differences_of_shape_are_kept_whole(shapes):
    a, b = (state(n, shapes={"shared": (2,), **shapes(n)}) for n in (5, 7))
    result = cf.blend([a, b], like=b).state_dict()
    assert all(torch.equal(result[name], b[name]) for name in shapes(7))


def with_tokens(folder, seed, tokens, tied=False):
    llama(seed, vocabulary=len(tokens), tied=tied).save_pretrained(folder)
    vocabulary = {token: index for index, token in enumerate(tokens) if token}
    (folder / "tokenizer.json").write_text(json.dumps({"model": {"vocab": vocabulary}}))
    return folder


def assert_by_token(result, folders, vocabularies):
    """Rows of the first model's tokens that both have are means, and the rest are its own."""
    ours, theirs = map(load, folders)
    for name in {"model.embed_tokens.weight", "lm_head.weight"} & set(ours):
        expected = ours[name].clone()
        for row, token in enumerate(vocabularies[0]):
            if token in vocabularies[1]:
                expected[row] = (expected[row] + theirs[name][vocabularies[1].index(token)]) / 2
        assert torch.equal(result[name].cpu(), expected), name


COMMON = [f"t{i}" for i in range(30)]


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize(
    "theirs",
    [[*COMMON, "y", "x"], [*COMMON, "y", "z"], [*COMMON[::-1], "x"], [*COMMON, "z", "y", "x"]],
)
def test_rows_are_matched_by_token(theirs, tied, tmp_path, device):
    ours = [
        *COMMON,
        "x",
        "y",
    ]  # as many as the hidden size, so only names tell which rows are tokens
    folders = [
        with_tokens(tmp_path / str(k), k + 1, own, tied) for k, own in enumerate([ours, theirs])
    ]
    blend = cf.blend(folders, like=folders[0] if len(theirs) != len(ours) else None)
    blend.save(tmp_path / "out", device=device)
    assert_by_token(load(tmp_path / "out"), folders, [ours, theirs])
    assert logits(load_causal(tmp_path / "out")).shape[-1] == len(ours)
    norms = [load(folder)["model.norm.weight"] for folder in folders]
    assert torch.equal(blend["model.norm.weight"], sum(norms) / 2)


def test_a_token_that_was_added_into_padding_keeps_its_row(tmp_path):
    folders = [
        with_tokens(tmp_path / str(k), k + 1, [*COMMON, own]) for k, own in enumerate([None, "x"])
    ]
    assert notes_of(cf.blend, folders) == ""
    assert_identical(cf.blend(folders).state_dict(), cf.blend([*map(load, folders)]).state_dict())


def test_rows_are_matched_by_sentencepiece_token(tmp_path):
    import sentencepiece

    folders, vocabularies = [tmp_path / "a", tmp_path / "b"], []
    for seed, (folder, text) in enumerate(
        zip(folders, ["the cat sat on a mat", "a hen ate the corn"])
    ):
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter([text] * 9),
            model_writer=(model := io.BytesIO()),
            model_type="bpe",
            vocab_size=24,
            minloglevel=2,
        )
        llama(seed + 1, vocabulary=24).save_pretrained(folder)
        (folder / "tokenizer.model").write_bytes(model.getvalue())
        pieces = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
        vocabularies.append([pieces.id_to_piece(index) for index in range(24)])
    assert vocabularies[0] != vocabularies[1]
    assert_by_token(cf.blend(folders).state_dict(), folders, vocabularies)


def test_vocabularies_that_cannot_be_read_must_be_the_same(tmp_path):
    for name in "ab":
        save_model(tmp_path / name, {"embed.weight": torch.ones(3, 2)}, tekken={"vocab": name})
    with pytest.raises(cf.MismatchError, match=r"different tekken\.json"):
        cf.blend([tmp_path / "a", tmp_path / "b"])


def test_a_diff_reports_vocabularies_that_cannot_be_matched(tmp_path):
    for name in "ab":
        save_model(tmp_path / name, {"embed.weight": torch.ones(3, 2)}, tekken={"vocab": name})
    (comparison,) = cf.diff([tmp_path / "a", tmp_path / "b"]).comparisons
    (blocker,) = comparison.blockers
    assert "different tekken.json" in blocker


def test_a_recipes_rows_follow_its_tokenizer(tmp_path):
    ours, theirs = [*COMMON, "x", "y"], [*COMMON, "y", "x"]
    folders = [
        str(with_tokens(tmp_path / str(k), k + 1, own)) for k, own in enumerate([ours, theirs])
    ]
    recipe = {"merge_method": "linear", "models": folders[::-1], "parameters": {"weight": 1}}
    for owner in ({"tokenizer_source": folders[0]}, {"base_model": folders[0]}):
        result = cf.recipe({**recipe, **owner}).state_dict()
        assert_by_token(result, [tmp_path / "0", tmp_path / "1"], [ours, theirs])


@pytest.mark.parametrize("lead", [[*COMMON, None, None], None])
def test_inputs_are_matched_with_each_other_where_the_first_has_no_token(lead, tmp_path):
    ours, theirs = [*COMMON, "x", "y"], [*COMMON, "y", "z"]
    folders = [with_tokens(tmp_path / str(k), k + 1, own) for k, own in enumerate([ours, theirs])]
    base = with_tokens(tmp_path / "base", 0, lead or ours)
    if lead is None:
        (base / "tokenizer.json").unlink()
    rows = cf.blend([base, *folders], [0, 0.5, 0.5]).state_dict()["lm_head.weight"]
    first, a, b = (load(folder)["lm_head.weight"] for folder in (base, *folders))
    assert torch.equal(rows[30:], torch.stack([first[30], (a[31] + b[30]) / 2]))


def test_a_pipelines_text_encoder_goes_by_its_own_tokenizer(tmp_path):
    for seed, tokens in enumerate(["abc", "acb"]):
        root, table = tmp_path / tokens, torch.arange(3.0)[:, None].repeat(1, 2) * (1 + 9 * seed)
        save_model(root / "text_encoder", {"embeddings.token_embedding.weight": table})
        index = {
            "text_encoder": ["transformers", "CLIPTextModel"],
            "tokenizer": ["transformers", "CLIPTokenizer"],
        }
        vocabulary = {token: index for index, token in enumerate(tokens)}
        files_in(root, {"model_index.json": index, "tokenizer/vocab.json": vocabulary})
    [rows] = cf.blend([tmp_path / "abc", tmp_path / "acb"], [1, 1]).state_dict().values()
    assert rows[:, 0].tolist() == [0, 21, 12]


def test_the_head_of_a_last_slice_is_matched_by_token_or_refused(tmp_path):
    ours, theirs = [*COMMON, "x", "y"], [*COMMON, "y", "x"]
    a, b = (str(with_tokens(tmp_path / str(k), k + 1, own)) for k, own in enumerate([ours, theirs]))

    def sliced(*models):
        parts = [{"sources": [{"model": m, "layer_range": [0, 4]} for m in own]} for own in models]
        return cf.recipe({"merge_method": "linear", "slices": parts, "parameters": {"weight": 1}})

    assert_by_token(
        sliced([a, b], [b, a]).state_dict(), [tmp_path / "0", tmp_path / "1"], [ours, theirs]
    )
    with pytest.raises(cf.MismatchError, match="give 'x' different ids"):
        sliced([a], [b])
