"""Play Othello in the terminal against the network that train.py saved."""

import argparse
import sys
from pathlib import Path

import numpy as np
from network import evaluator, new_model
from rules import NAMES, PASS, START, after, is_over, legal_moves, unpack
from search import searching_player

import tinygrad_lite as tl

COLOURS = ["black", "white"]


def show(position, turn):
    """Print the board and the score, with a star on each legal move. `turn` is 0 for Black and 1 for White."""
    black, white = unpack(position[0, [turn, 1 - turn]]).astype(bool)
    marks = np.select([black, white, legal_moves(position)[0, :PASS]], ["X", "O", "*"], ".")
    print("\n  a b c d e f g h")
    for number, row in enumerate(marks.reshape(8, 8), start=1):
        print(number, *row)
    print(f"Black (X) {black.sum()}, White (O) {white.sum()}")


def ask(position):
    """The person's move, after as many tries as it takes."""
    choices = [NAMES[square] for square in np.flatnonzero(legal_moves(position))]
    while (answer := input(f"Your move ({' '.join(choices)}, or quit): ").strip().lower()) not in choices:
        if answer in ("q", "quit", "exit"):
            raise EOFError
        print(f"{answer!r} is not a legal move. Type a column and a row, such as {choices[0]}.")
    return NAMES.index(answer)


def play(computer, person):
    """One game, in which `person` is 0 to play Black or 1 to play White."""
    position, turn = START, 0
    while not is_over(position)[0]:
        if legal_moves(position)[0, PASS]:
            move = PASS
            print("You have no move and pass." if turn == person else "The computer has no move and passes.")
        elif turn == person:
            show(position, turn)
            move = ask(position)
        else:
            move = computer(position)[0]
            print(f"The computer plays {NAMES[move]}.")
        position, turn = after(position, [move]), 1 - turn
    show(position, turn)
    yours, its = np.bitwise_count(position[0] if turn == person else position[0, ::-1])
    print("A draw." if yours == its else "You win." if yours > its else "The computer wins.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", type=Path, default="othello.safetensors", metavar="FILE", help="from train.py")
    parser.add_argument("--colour", choices=COLOURS, default="black", help="yours; black moves first")
    parser.add_argument("--depth", type=int, choices=range(1, 6), default=3, help="how many moves it looks ahead")
    parser.add_argument("--seed", type=int, help="makes its choice between equal moves repeatable")
    arguments = parser.parse_args()

    model = new_model()
    try:
        tl.load(arguments.model, model)
    except (OSError, tl.CheckpointError) as error:
        sys.exit(f"{error}\nMake a model with: python {Path(sys.argv[0]).with_name('train.py')}")
    computer = searching_player(evaluator(model), arguments.depth, np.random.default_rng(arguments.seed))
    print(f"You play {arguments.colour}.")
    try:
        play(computer, COLOURS.index(arguments.colour))
    except EOFError, KeyboardInterrupt:
        print("\nGame abandoned.")


if __name__ == "__main__":
    main()
