"""Models, names and prompt sets as people publish them."""

import json
import shutil

import jax
import numpy as np
import pytest
from language_models import CONFIG, TEXT, WORDS, save_model, save_tokenizer
from safetensors.numpy import load_file, save_file

import jaxattn
from jaxattn import InputError, pretrained
from jaxattn.pretrained import Prompt
from jaxattn.pretrained.series import Series
from jaxattn.pretrained.steps import checked_steps, places_of, steps_of
from jaxattn.pretrained.tokenising import tokens_of


@pytest.fixture
def folder(tmp_path):
    return save_model(tmp_path / "step10")


def rewrite(folder, change=None, **config):
    (folder / "config.json").write_text(json.dumps(CONFIG | config))
    if change:
        save_file(change(load_file(folder / "model.safetensors")), folder / "model.safetensors")
    return folder


@pytest.mark.parametrize(
    "rename",
    [
        lambda name: f"_orig_mod.{name}",
        lambda name: f"module.{name}".replace(".mlp.", "._checkpoint_wrapped_module.mlp."),
        lambda name: name.removeprefix("model."),
        lambda name: name.replace("model.embed_tokens", "lm_head"),
    ],
)
def test_tensors_load_under_the_names_that_trainers_give_them(rename, folder):
    expected = pretrained.load(folder).digest()
    rewrite(folder, lambda tensors: {rename(name): one for name, one in tensors.items()})
    assert pretrained.load(folder).digest() == expected


def test_a_key_that_changes_nothing_is_ignored_and_a_doubtful_one_is_warned_of(folder):
    expected = pretrained.load(folder).digest()
    assert pretrained.load(rewrite(folder, internal_version="tiny-1")).digest() == expected
    for key, value in {"auto_map": {"AutoModel": "mine.Model"}, "rope_interleaved": True}.items():
        with pytest.warns(UserWarning, match=f"{key} = .* is ignored"):
            assert pretrained.load(rewrite(folder, **{key: value})).digest() == expected


def test_the_tokenizer_decides_bos_and_a_text_gets_it_once(folder):
    model, ana = pretrained.load(rewrite(folder, bos_token_id=5)), WORDS.index("Ana")
    for text in ("Ana", "<s> Ana"):
        assert tokens_of(model, Prompt(text), bos=True).ids == (1, ana)
        assert model.model.encode(text) == [1, ana]

    saved = json.loads((folder / "tokenizer.json").read_text()) | {"post_processor": None}
    (folder / "tokenizer.json").write_text(json.dumps(saved))
    assert pretrained.load(folder).bos_token == 5
    (folder / "tokenizer_config.json").write_text('{"bos_token": {"content": "<s>"}}')
    model = pretrained.load(folder)
    assert (model.bos_token, model.adds_bos, model.model.encode("Ana")) == (1, False, [ana])


def test_a_pretrained_model_takes_strings(folder):
    model = pretrained.load(folder)
    expected = jax.jit(model.model)(np.array([[1, 2, 4], [1, 3, 4]])).logits
    found = jax.jit(lambda: (model("Ana likes"), model(["Ana likes", "Bob likes"])))()
    np.testing.assert_allclose(found[0].logits, expected[0], atol=1e-5)
    np.testing.assert_allclose(found[1].logits, expected, atol=1e-5)


def test_an_answers_probability_is_that_of_all_its_tokens(folder):
    model = pretrained.load(folder)
    options = {"bos": True, "planes": False, "shuffles": 0, "progress": False}
    found = jaxattn.score(model, Prompt(TEXT, " green. Ana"), **options).squeeze()
    odds = np.array(jax.jit(lambda: jax.nn.softmax(model(f"{TEXT} green.").logits))())[-3:]
    each = odds[np.arange(3), [WORDS.index(word) for word in ("green", ".", "Ana")]]
    assert found.answer_probability == pytest.approx(each.prod(), rel=1e-4)
    assert found.first_token_probability == pytest.approx(each[0], rel=1e-4)


@pytest.mark.parametrize(
    ("prompt", "token"),
    [
        (Prompt("Ana likes", "red"), " red"),
        (Prompt("Ana likes", " red"), " red"),
        (Prompt("Ana likes", "red", verbatim=True), "red"),
        (Prompt("Ana likes", "7"), " 7"),
        (Prompt("Answer:", "red"), " red"),
        (Prompt("Ana likes,", "red"), " red"),
        (Prompt("Ana likes 3 + 4 =", "7"), " 7"),
        (Prompt("Ana likes 3+4=", "7"), "7"),
        (Prompt("Ana likes 1", "7"), "7"),
        (Prompt("Ana likes 1.", "7"), "7"),
        (Prompt("Ana likes (", "red"), "red"),
        (Prompt("Ana likes\n", "red"), "red"),
        (Prompt("Ana likes 很", "红"), "红"),
        (Prompt("likes", "red"), "red"),
    ],
)
def test_an_answer_is_tokenised_as_in_running_text(prompt, token, folder):
    words = ["?", "<s>", "red", " red", "7", " 7", "红", " 红"]
    save_tokenizer(folder, words, r" ?(?:Answer|Ana|likes|red|\S)|\s")
    assert tokens_of(pretrained.load(folder), prompt, bos=False).answer == (words.index(token),)


def test_a_model_of_characters_gets_no_space_added(folder):
    save_tokenizer(folder, ["?", "<s>", "a", "b", " "], ".")
    assert tokens_of(pretrained.load(folder), Prompt("ab a", "b"), bos=False).answer == (3,)


def test_a_word_that_a_tokenizer_cannot_write_is_named(folder):
    save_tokenizer(folder, ["!", "<s>", "Ana", "likes"])
    with pytest.raises(InputError, match="no token for 'Bob'"):
        jaxattn.score(folder, "Ana likes Bob likes Ana")
    with pytest.raises(InputError, match="no token for 'Bob'"):
        pretrained.load(folder)("Bob")
    (folder / "book.txt").write_text("Ana likes Bob " * 50)
    with pytest.raises(InputError, match="no token for 'Bob'"):
        jaxattn.tasks.Text(path=folder / "book.txt", tokenizer=folder, length=4).describe_data()


def steps_in(names):
    return steps_of(names.split(), places_of(names.split()))


@pytest.mark.parametrize(
    ("names", "steps"),
    [
        ("a/step-500k-1T b/step-1.5M step20-tokens4B iter_0000007/", [5e5, 15e5, 20, 7]),
        ("global_step9/hf ckpt_12 ep0-ba30 step1,000 run/2000", [9, 12, 30, 1000, 2000]),
        ("step5-run/checkpoint-20 step5-run/checkpoint-10", [20, 10]),
        ("stage2-step1000-tokens5B stage1-step900-tokens4B", [1000, 900]),
        ("EleutherAI/pythia-14m", [0]),
    ],
)
def test_steps_are_read_from_names_as_people_write_them(names, steps):
    assert steps_in(names) == steps


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        ("c/stage2-step100 c/stage1-step900", "Each stage counts"),
        ("e/checkpoint-1000 e/final e/checkpoint-300", "e/final has no step"),
        ("b/checkpoint-500 a/checkpoint-500", "of step 500"),
    ],
)
def test_no_step_is_made_up_beside_real_ones(names, cause):
    with pytest.raises(InputError, match=f"{cause}.*--steps"):
        steps_in(names)


def test_models_without_steps_keep_the_order_given():
    with pytest.warns(UserWarning, match="order given"):
        assert steps_in("small large") == [0, 1]


def test_given_steps_must_differ():
    assert checked_steps([1000, 9000], 2) == [1000, 9000]
    with pytest.raises(InputError, match="2 different whole numbers"):
        checked_steps([5, 5], 2)


def test_checkpoints_that_repeat_one_another_in_part_get_a_warning(folder):
    later, stale = (
        save_model(folder.with_name("step20"), 1),
        load_file(folder / "model.safetensors"),
    )
    compare_checkpoints([folder, later])
    rewrite(later, lambda own: own | {name: stale[name] for name in stale if "layers.1" in name})
    with pytest.warns(
        UserWarning, match=r"step20 repeats 7 of its 15 weight matrices from .*step10"
    ):
        compare_checkpoints([folder, later])


@pytest.fixture
def cached(folder, tmp_path, monkeypatch):
    """A sharded model in a Hub cache, as a download of the whole repository leaves it."""
    import huggingface_hub.constants

    repository, commit = tmp_path / "cache" / "models--someone--model", "a" * 40
    snapshot = shutil.copytree(folder, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    shard = (snapshot / "model.safetensors").rename(snapshot / "model-1-of-1.safetensors")
    index = {"weight_map": dict.fromkeys(load_file(shard), shard.name)}
    (snapshot / "model.safetensors.index.json").write_text(json.dumps(index))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(repository.parent))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    return huggingface_hub


def test_a_sharded_model_that_was_fetched_loads_offline(cached, folder):
    assert pretrained.load("someone/model").digest() == pretrained.load(folder).digest()


def test_any_error_of_the_network_becomes_a_message(cached, monkeypatch):
    class ProxyError(Exception):
        pass

    def fail(*_, **__):
        raise ProxyError("407")

    monkeypatch.setattr(cached, "hf_hub_download", fail)
    with pytest.raises(InputError, match=r"cannot be fetched \(ProxyError: 407\)"):
        pretrained.load("someone/model")


@pytest.mark.slow
def test_two_models_of_one_name_keep_their_own_results(tmp_path, command):
    for seed, parent in enumerate("ab"):
        (tmp_path / parent).mkdir()
        save_model(tmp_path / parent / "checkpoint-500", seed)
    for parent, name in [("a", "500"), ("b", "500-2"), ("a", "500")]:
        options = "--text", TEXT, "--bos", "--no-planes", "--shuffles", "0"
        printed = command("score", tmp_path / parent / "checkpoint-500", *options)[1]
        assert f"checkpoint-{name}/scores.nc" in printed


PLAIN = [Prompt(" één two"), Prompt("=three")]
PAIR = [Prompt("a, b", " 7", "c, d", " e")]


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.txt", " één two\r\n\r\n=three \r\n".encode("utf-16"), PLAIN),
        ("a.txt", " één two\n=three".encode("utf-8-sig"), PLAIN),
        ("a.JSON", json.dumps([" één two", {"text": "=three", "prompt": "no"}]), PLAIN),
        ("a.jsonl", '" één two"\n{"id": 1, "Prompt": "=three"}\n', PLAIN),
        ("lines.json", '{"clean": " één two"}\n{"clean": "=three"}', PLAIN),
        ("a.yaml", '- " één\n  two"\n- input: =three\n', PLAIN),
        ("a.tsv", "My prompts\n\nid\tSentence\n1\t één two\n2\t=three\n", PLAIN),
        ("a.csv", ',clean,corrupted,answer,wrong answer\n0,"a, b","c, d", 7, e\n', PAIR),
        ("a.csv", 'text, corrupt, answer, incorrect\n"a,\xa0b", "c, d", " 7", " e"', PAIR),
        ("a.csv", "Clean;Corrupt;Correct;Incorrect\r\na, b;c, d; 7; e\r\n;;;\r\n", PAIR),
        (
            "a.json",
            '{"seq_labels": [], "prompts": [{"clean": "a, b", "corrupt": "c, d", '
            '"answers": [" 7"], "wrong_answers": [" e"]}]}',
            PAIR,
        ),
        (
            "a.json",
            '{"clean_prefix": "a, b", "patch_prefix": "c, d", "clean_answer": " 7", '
            '"patch_answer": " e", "case": {"n": 1}}',
            PAIR,
        ),
        ("a.jsonl", '{"question": "3+4=", "target": 7}', [Prompt("3+4=", "7")]),
    ],
)
def test_prompt_files_as_people_save_them(name, content, expected, tmp_path):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    assert pretrained.read_prompts(tmp_path / name) == expected


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", '"a"\n\n{"text": "b",}', "line 3 is not JSON"),
        ("a.json", '["a",\n"b",]', "line 2 is not JSON"),
        ("a.jsonl", '{"story": "a"}', r"cannot find the text among \['story'\].*--field"),
        ("a.csv", "prompt,input\na,b", "'prompt' and 'input' could each be the text"),
        ("a.csv", "id,text\n1,a, b", "line 2: this row has 3 cells"),
        ("a.csv", "text,answer\na", "line 2: this row has 1 cells"),
        ("a.csv", "text,answer\n,b", "line 2: the prompt is empty"),
        ("a.yaml", "- text: {a: b}", "prompt 1: 'text' must be text"),
        ("a.jsonl", '{"text": "a", "answers": [" b", " c"]}', "'answers' lists 2 texts"),
        ("a.txt", "a\n" * 1001, "--count"),
        ("a.txt", "\n", "1 to 1,000 prompts"),
    ],
)
def test_a_bad_prompt_file_is_refused_with_the_place(name, content, message, tmp_path):
    (tmp_path / name).write_text(content)
    with pytest.raises(InputError, match=message):
        pretrained.read_prompts(tmp_path / name)


def test_fields_can_be_named_and_a_long_file_cut(tmp_path):
    (tmp_path / "a.csv").write_text("text,story,ending\n" + "no,a, b\n" * 2000)
    fields = {"text": "Story", "answer": "ending"}
    assert (
        pretrained.read_prompts(tmp_path / "a.csv", fields=fields, count=2)
        == [Prompt("a", " b")] * 2
    )


def compare_checkpoints(folders):
    series = Series.of(folders)
    for step in series.steps(None):
        series.warn_of_copies(series.load(step), step)
