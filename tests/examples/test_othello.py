import importlib
import os
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "examples" / "othello"
DATA = os.environ.get("TINYGRAD_LITE_DATA")
needs_data = pytest.mark.skipif(not DATA, reason="TINYGRAD_LITE_DATA does not name the folder with othello/")

WIPEOUT = "E6 F4 E3 F6 G5 D6 E7 F5 C5"  # Black takes every disc in nine moves.
WRITTEN = '[Event "Zürich"]\n[Result "64-0"]\n1. E6 F4\n2. E3 F6\n3. G5 D6\n4. E7 F5\n5. C5\n\n'


@pytest.fixture(scope="module")
def othello():
    """The example's modules, whose plain names must not stay importable for other tests."""
    names = ["rules", "search", "games", "pgn", "network", "play"]
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(EXAMPLE)
        modules = {name: importlib.import_module(name) for name in names}
    for name in names:
        del sys.modules[name]
    return SimpleNamespace(**modules)


@pytest.fixture(scope="module")
def random_games(othello):
    return othello.games.generate(othello.search.random_player(np.random.default_rng(0)), 100)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A short run, with fewer games to learn from, and matches that look only one move ahead."""
    folder = tmp_path_factory.mktemp("othello")
    (folder / "short.py").write_text("import train; train.GAMES_A_ROUND, train.DEPTH = 2000, 1; train.main()")
    return SimpleNamespace(folder=folder, result=run(folder / "short.py", folder))


def run(script, folder, *arguments, typed=""):
    command = [sys.executable, EXAMPLE / script, *arguments]
    environment = os.environ | {"PYTHONPATH": f"{ROOT}{os.pathsep}{EXAMPLE}"}
    return subprocess.run(command, input=typed, capture_output=True, text=True, env=environment, cwd=folder)


def check_strength(result, against_random=190, against_greedy=160):
    assert result.returncode == 0, result.stderr
    assert set(re.findall(r"compiled: (\w+)", result.stdout)) == {"True"}
    assert int(re.search(r"Against random.* won (\d+) of 200", result.stdout)[1]) >= against_random
    assert int(re.search(r"Against disc-greedy.* won (\d+) of 200", result.stdout)[1]) >= against_greedy


def squares(othello, names):
    return [othello.rules.NAMES.index(name) for name in names.lower().split()]


def board(*rows):
    """A position in which X is to move, from its top rows."""
    marks = "".join(row.ljust(8) for row in rows)
    return np.array([[sum(1 << at for at, mark in enumerate(marks) if mark == side) for side in "XO"]], np.uint64)


def test_a_short_run_wins_most_games(trained):
    check_strength(trained.result, 150, 150)


@pytest.mark.long
def test_it_wins_after_learning_from_its_own_games(tmp_path):
    check_strength(run("train.py", tmp_path))


@needs_data
@pytest.mark.long
def test_it_wins_after_learning_from_tournament_games(tmp_path):
    check_strength(run("train.py", tmp_path, "--games", Path(DATA).resolve() / "othello", "--model", "wthor.model"))
    assert (tmp_path / "wthor.model").is_file()


@needs_data
def test_replayed_tournament_games_end_with_their_recorded_scores(othello):
    path = Path(DATA) / "othello" / "WTH_2024.pgn"
    scores = np.array(re.findall(r'Result "(\d+)-(\d+)"', path.read_text(encoding="utf-8")), int)
    games, finished = othello.pgn.read_file(path)
    positions, colours = othello.games.replay(games)
    lead = othello.rules.disc_lead(positions[:, -1]) * colours[:, -1]
    empty = (games == othello.rules.PASS).sum(axis=1)  # These go to the winner.
    assert finished.all()
    np.testing.assert_array_equal(lead + np.sign(lead) * empty, scores[:, 0] - scores[:, 1])


def test_the_game_tree_has_its_known_size(othello):
    positions = othello.rules.START
    for expected in [4, 12, 56, 244, 1396, 8200, 55092, 390216]:
        parents, moves = np.nonzero(othello.rules.legal_moves(positions))
        positions = othello.rules.after(positions[parents], moves)
        assert len(positions) == expected
    assert othello.rules.legal_moves(positions).sum() == 3005288  # The first level with passes.


def test_a_line_may_span_the_board_but_not_wrap_around(othello):
    rules = othello.rules
    np.testing.assert_array_equal(rules.after(board("XOOOOOO"), [7]), board("OOOOOOOO"))
    assert np.flatnonzero(rules.legal_moves(board("......XO"))).tolist() == [rules.PASS]


def test_a_player_without_a_move_passes_and_two_end_the_game(othello):
    rules, stuck = othello.rules, board("OX")
    assert np.flatnonzero(rules.legal_moves(stuck)).tolist() == [rules.PASS]
    np.testing.assert_array_equal(rules.after(stuck, [rules.PASS]), board("XO"))
    assert rules.is_over(np.concatenate([stuck, board("X.O"), rules.START])).tolist() == [False, True, False]


@pytest.mark.parametrize("depth", [2, 3, 4])
def test_the_search_sees_a_loss_behind_a_pass(othello, depth):
    values = othello.search.move_values(board("OX"), lambda positions: np.zeros(len(positions)), depth)
    assert values[0, othello.rules.PASS] == -3 * othello.search.WIN


def test_replaying_finds_the_passes_that_are_not_written(othello):
    starts = othello.rules.START.repeat(100, axis=0)
    player = othello.search.random_player(np.random.default_rng(1))
    moves, black_leads = othello.games.play_out(starts, player, player)
    games = othello.games.generate(othello.search.random_player(np.random.default_rng(1)), 100)
    assert (moves[:, :60] != games).any()
    positions, leads = othello.games.outcomes(games)
    after_first_move = np.bitwise_count(positions).sum(axis=1) == 5
    np.testing.assert_array_equal(leads[after_first_move], -black_leads)


def test_no_game_is_on_both_sides_of_the_split(othello, random_games):
    parts = othello.games.split(random_games.repeat(3, axis=0), np.random.default_rng(0))
    training, validation = ({game.tobytes() for game in part} for part in parts)
    assert (len(training), len(validation)) == (95, 5)
    assert not training & validation


def test_a_match_has_different_openings_and_both_colours(othello):
    starts = othello.games.openings(100, np.random.default_rng(0))
    assert len(np.unique(starts, axis=0)) == 100

    def first_move(positions):
        return othello.rules.legal_moves(positions).argmax(axis=1)

    leads = othello.games.match(first_move, first_move, starts)
    assert leads.any()
    np.testing.assert_array_equal(leads[:100], -leads[100:])


@pytest.mark.parametrize("count", [1, 512, 1300])
def test_padding_leaves_the_values_alone(othello, random_games, count):
    model, positions = othello.network.new_model(), othello.games.outcomes(random_games)[0][:count]
    expected = model(othello.network.planes(positions)).numpy()[:, 0]
    np.testing.assert_allclose(othello.network.evaluator(model)(positions), expected, atol=1e-5)


@pytest.mark.parametrize(
    "content",
    [
        WRITTEN.encode(),
        WRITTEN.encode("utf-8-sig"),
        WRITTEN.replace("\n", "\r\n").encode("cp1252"),
        WRITTEN.replace("\n", " ").encode(),
        WIPEOUT.lower().replace(" ", "").encode(),
        b'[Event "A1 [b2]"] 1.e6 {not\nd3 [%eval 0]} 1... f4?! ; or d6\n2.e3 f6 3.g5 d6 4.e7 f5 5.c5 pass 64-0',
    ],
    ids=["plain", "byte-order mark", "windows", "one line", "bare moves", "annotated"],
)
def test_games_are_read_as_people_write_them(othello, tmp_path, content):
    (tmp_path / "games.pgn").write_bytes(content)
    games, finished = othello.pgn.read_file(tmp_path / "games.pgn")
    assert games.tolist() == [squares(othello, WIPEOUT) + [othello.rules.PASS] * 51]
    assert finished.tolist() == [True]


def test_unfinished_games_are_counted_and_left_out(othello, random_games, tmp_path):
    whole = " ".join(othello.rules.NAMES[square] for square in random_games[0] if square != othello.rules.PASS)
    (tmp_path / "a.pgn").write_text(WRITTEN + '[Event "?"]\n1. F5 D6 *', encoding="utf-8")
    (tmp_path / "b.PGN").write_text(whole)
    games, unfinished = othello.pgn.read_folder(tmp_path)
    assert (len(games), unfinished) == (2, 1)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (WRITTEN + WRITTEN.replace("G5", "A1"), "games.pgn, game 2: move 5, A1, is illegal. Correct or remove"),
        (WRITTEN + WRITTEN.replace("G5", "G9"), "games.pgn, game 2, line 13: 'G9' is not a move"),
        ("F5 " * 61, "games.pgn, game 1, line 1: more than 60 moves"),
        ("", "games.pgn holds no moves"),
        (WRITTEN * 2, "fewer than two different finished games"),
        (None, "has no .pgn files"),
    ],
    ids=["illegal", "misspelt", "run together", "empty", "too few", "no files"],
)
def test_unusable_games_get_a_message(tmp_path, text, message):
    if text is not None:
        (tmp_path / "games.pgn").write_text(text, encoding="utf-8")
    result = run("train.py", tmp_path, "--games", ".")
    assert result.returncode == 1
    assert message in result.stderr
    assert "Traceback" not in result.stderr


@pytest.mark.parametrize(
    ("command", "remedy"),
    [(["train.py", "--games", "absent"], "https://"), (["play.py", "--model", "absent"], "train.py")],
)
def test_a_missing_path_gets_a_remedy(tmp_path, command, remedy):
    result = run(command[0], tmp_path, *command[1:])
    assert result.returncode == 1
    assert "absent" in result.stderr
    assert remedy in result.stderr
    assert "Traceback" not in result.stderr


@pytest.mark.parametrize("colour", ["black", "white"])
def test_a_person_who_tries_each_square_in_turn_loses_a_whole_game(othello, trained, colour):
    typed = "\n".join(othello.rules.NAMES * 60)
    result = run("play.py", trained.folder, "--colour", colour, "--seed", "0", typed=typed)
    assert result.returncode == 0, result.stderr
    assert result.stdout.endswith("The computer wins.\n")
    black, white = map(int, re.findall(r"Black \(X\) (\d+), White \(O\) (\d+)", result.stdout)[-1])
    assert (black < white) == (colour == "black")


@pytest.mark.parametrize("ending", ["quit\nd3\n", ""], ids=["quit", "end of input"])
def test_a_person_can_mistype_and_leave(trained, ending):
    result = run("play.py", trained.folder, typed="\nz9\na1\n F5 \n" + ending)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("is not a legal move") == 3
    assert result.stdout.count("The computer plays") == 1
    assert result.stdout.endswith("Game abandoned.\n")


@pytest.mark.parametrize(
    ("person", "expected"),
    [(0, ["You have no move and pass.", "The computer wins."]), (1, ["The computer has no move", "You win."])],
)
def test_passes_are_made_and_announced(othello, monkeypatch, capsys, person, expected):
    monkeypatch.setattr(othello.play, "START", board("OX"))
    monkeypatch.setattr("builtins.input", lambda prompt: "c1")
    othello.play.play(othello.search.random_player(np.random.default_rng(0)), person)
    output = capsys.readouterr().out
    assert all(message in output for message in [*expected, "Black (X) 0, White (O) 3"])
