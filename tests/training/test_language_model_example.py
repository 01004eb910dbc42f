"""The example that fine-tunes a language model, on a tiny one that needs no download."""

import re
import subprocess
from pathlib import Path

import pytest

from fork_server import python
from standing_job import BFRUN

EXAMPLE = Path(__file__).parents[2] / "examples" / "fine_tune_gpt2.py"
WORDS = ["the", "ranks", "talk", "until", "they", "agree"]


@pytest.fixture
def fine_tune(tmp_path):
    # Imported here, or every run of pytest would spend seconds on them as it collects.
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import AutoModelForCausalLM, GPT2Config, PreTrainedTokenizerFast

    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, "the"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(tmp_path / "tiny")
    config = GPT2Config(vocab_size=len(WORDS), n_positions=8, n_embd=16, n_layer=1, n_head=1)
    AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path / "tiny")

    def run(text, options=""):
        (tmp_path / "a book.txt").write_bytes(text)
        command = [BFRUN, "-np", "2", *python(), EXAMPLE, "a book.txt", "--model", "tiny"]
        command += f"--length 8 --lr 0.01 {options}".split()
        return subprocess.run(command, capture_output=True, text=True, timeout=240, cwd=tmp_path)

    return run


@pytest.mark.thorough
def test_the_loss_falls_and_the_model_is_saved(fine_tune, tmp_path):
    from transformers import AutoModelForCausalLM

    job = fine_tune(" ".join(WORDS * 100).encode(), "--save new/tuned")
    assert job.returncode == 0, job.stderr
    before, after = map(float, re.search(r"(\S+) before, (\S+) after", job.stdout).groups())
    assert after < before / 4
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "new" / "tuned").config.n_embd == 16


@pytest.mark.thorough
def test_too_short_a_text_is_named(fine_tune):
    job = fine_tune(b"they agree")
    assert job.returncode == 1
    assert "the text has 2 tokens, but 2 ranks need 24" in job.stderr
