"""The ranks' output and input, through pipes and at a terminal."""

import fcntl
import os
import select
import signal
import struct
import subprocess
import termios
from collections import Counter

import pytest
from bfrun_harness import TIMEOUT, Job, python, run


def read_until(fd, text):
    seen = b""
    while text not in seen:
        assert select.select([fd], [], [], TIMEOUT)[0], seen
        chunk = os.read(fd, 4096)
        assert chunk, seen
        seen += chunk
    return seen


@pytest.mark.parametrize("merged", [False, True])
def test_lines_stay_whole_under_stress(tmp_path, merged):
    lengths = [1, 80, 5_000] * 100 + [70_000, 3_000_000]
    program = f"""
        for length in {lengths}:
            for stream, letters in [(sys.stdout, "abcd"), (sys.stderr, "ABCD")]:
                for piece in [letters[rank], letters[rank] * length, "\\n"]:
                    stream.write(piece)
    """
    stderr = subprocess.STDOUT if merged else subprocess.PIPE
    code, out, err = run(tmp_path, python(4, program), stderr=stderr)
    assert code == 0
    for text, letters in [(out, "abcdABCD")] if merged else [(out, "abcd"), (err, "ABCD")]:
        seen = Counter(("".join(set(line)), len(line) - 1) for line in text.splitlines())
        assert seen == Counter((letter, length) for letter in letters for length in lengths)


def test_lines_stay_whole_across_pauses(tmp_path):
    program = "print('rank', end=' '); time.sleep(0.6 - 0.2 * rank); print(rank)"
    code, out, _ = run(tmp_path, python(3, program))
    assert (code, sorted(out.splitlines())) == (0, ["rank 0", "rank 1", "rank 2"])


def test_stdin_reaches_rank_0_and_bytes_are_unchanged(tmp_path):
    data = bytes(range(256)) * 8_000
    program = python(3, "sys.stdout.buffer.write(sys.stdin.buffer.read())")
    code, out, err = run(tmp_path, program, input=data)
    assert (code, err) == (0, "")
    assert os.fsencode(out) == data


def test_another_rank_can_have_stdin_for_a_debugger(tmp_path):
    program = "secret = 7 * rank\nif rank: breakpoint()\nprint(rank, repr(sys.stdin.read()))"
    with Job(tmp_path, ["--stdin", "1", *python(2, program)]) as job:
        shown = read_until(job.process.stdout.fileno(), b"(Pdb) ").decode()
        code, out, _ = job.finish(b"p secret\nc\nrest")
    assert code == 0
    assert all(text in shown + out for text in ("0 ''\n", "7\n", "1 'rest'\n"))


def test_a_rank_can_open_its_streams_by_name(tmp_path):
    script = "cat /dev/stdin >/dev/stderr"
    assert run(tmp_path, ["-np", "1", "sh", "-c", script], input=b"a") == (0, "", "a")


def test_prints_bars_and_prompts_are_live(tmp_path):
    program = """
        from tqdm import tqdm
        if rank == 1:
            print("first")
            for _ in tqdm(range(2)):
                wait_for("seen")
        else:
            wait_for("seen")
            print("hello", input("name? "))
    """
    with Job(tmp_path, python(2, program)) as job:
        assert read_until(job.process.stdout.fileno(), b"\n") == b"first\n"
        assert b"\n" not in read_until(job.process.stderr.fileno(), b"0/2")
        job.mark("seen")
        read_until(job.process.stdout.fileno(), b"name? ")
        assert job.finish(b"Ada\n")[:2] == (0, "hello Ada\n")


def test_a_terminal_gives_its_width_input_and_one_interrupt(tmp_path):
    program = """
        import shutil
        caught = []
        signal.signal(signal.SIGINT, lambda *_: caught.append(1))
        mark(f"ready{rank}")
        if rank == 0:
            print("got", input(f"{shutil.get_terminal_size().columns} wide? "))
        while not caught:
            time.sleep(0.01)
        time.sleep(0.3)
        print("interrupts:", len(caught))
    """
    keyboard, terminal = os.openpty()
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 40, 123, 0, 0))
    options = dict.fromkeys(["stdin", "stdout", "stderr"], terminal)
    options["preexec_fn"] = lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0)
    with Job(tmp_path, python(2, program), env={"COLUMNS": ""}, **options) as job:
        read_until(keyboard, b"123 wide? ")
        os.write(keyboard, b"yes\n")
        assert read_until(keyboard, b"got yes\r\n") == b"yes\r\ngot yes\r\n"
        job.wait_for("ready1")
        os.write(keyboard, b"\x03")
        assert read_until(keyboard, b"stopped by SIGINT").count(b"interrupts: 1") == 2
        assert job.finish()[0] == 130
    os.close(keyboard)
    os.close(terminal)


def test_a_reader_that_leaves_ends_the_job_quietly(tmp_path):
    reader, writer = os.pipe()
    with Job(tmp_path, python(2, "while True: print('line')"), stdout=writer) as job:
        os.close(writer)
        read_until(reader, b"line\n")
        os.close(reader)
        assert job.finish() == (141, "", "")


def test_a_full_disk_is_an_error(tmp_path):
    with open("/dev/full", "w") as full:
        result = run(tmp_path, ["-np", "1", "echo"], stdout=full)
    cause = "cause: No space left on device (os error 28)\n"
    assert result == (1, "", f"error: cannot write the ranks' output\n{cause}")


@pytest.mark.thorough
def test_a_reader_that_stalls_does_not_block_a_signal(tmp_path):
    env = {"BFRUN_LAST_OUTPUT_MS": "100"}
    with Job(tmp_path, ["-np", "2", "yes"], env=env, stderr=subprocess.STDOUT) as job:
        read_until(job.process.stdout.fileno(), b"y\n")
        job.process.send_signal(signal.SIGTERM)
        assert job.process.wait(TIMEOUT) == 143
        assert job.leftovers() == []


def test_output_is_tagged_on_screen_and_plain_in_files(tmp_path):
    logs = tmp_path / "run: 1" / "$logs"
    program = python(2, "print(f'a{rank}\\nb'); print('c', file=sys.stderr)")
    for _ in range(2):
        code, out, err = run(tmp_path, ["--tag-output", "--output-dir", logs, *program])
    assert (code, sorted(out.splitlines())) == (0, ["[0] a0", "[0] b", "[1] a1", "[1] b"])
    assert sorted(err.splitlines()) == ["[0] c", "[1] c"]
    assert {file.name: file.read_text() for file in logs.iterdir()} == {
        "rank0.stdout": "a0\nb\n",
        "rank1.stdout": "a1\nb\n",
        "rank0.stderr": "c\n",
        "rank1.stderr": "c\n",
    }


def test_a_log_that_cannot_be_written_is_an_error(tmp_path):
    (tmp_path / "rank0.stdout").symlink_to("/dev/full")
    message = "error: cannot write ./rank0.stdout\ncause: No space left on device (os error 28)\n"
    assert run(tmp_path, ["-np", "1", "--output-dir", ".", "echo"]) == (1, "\n", message)
    message = "error: cannot create /dev/null/a\ncause: Not a directory (os error 20)\n"
    assert run(tmp_path, ["-np", "1", "--output-dir", "/dev/null/a", "echo"]) == (1, "", message)
