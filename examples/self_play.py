"""Self-play at Nim: one policy plays both sides, and the winner's moves get +1 and the loser's -1."""

import random
from functools import partial

import torch

from rlmods import Learner, TransformersWrapper, cat_batches
from rlmods.objectives import GroupAdvantage, GRPOLoss

FEW_SHOT_MESSAGES = [  # Without example moves, a small model answers in prose.
    {"role": "system", "content": "Take 1 or 2 stones. The last stone wins."},
    {"role": "user", "content": "8 left. 1 or 2?"},
    {"role": "assistant", "content": "2"},
    {"role": "user", "content": "7 left. 1 or 2?"},
    {"role": "assistant", "content": "1"},
]
rng = random.Random(0)
policy = TransformersWrapper.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
learner = Learner(policy, GRPOLoss(entropy_coef=0.1), partial(torch.optim.AdamW, lr=1e-5, fused=True))


def sample_moves(piles):
    """Return the sampled batch and the stones taken from each pile, which is 0 for an invalid move."""
    chats = [[*FEW_SHOT_MESSAGES, {"role": "user", "content": f"{pile} left. 1 or 2?"}] for pile in piles]
    batch = policy.generate(chats, max_new_tokens=1, seed=rng.getrandbits(31))
    completions = [history.completion for history in batch["history"]]
    return batch, torch.tensor([int(text) if text in ("1", "2") else 0 for text in completions])


def run_games(game_count):
    """Run the games in parallel, and return a batch with one row per move."""
    piles = torch.tensor([rng.choice([2, 4]) for _ in range(game_count)])
    winner = torch.zeros(game_count, dtype=torch.long)
    turns = []
    while len(active := (piles > 0).nonzero()[:, 0]):
        player = len(turns) % 2
        batch, taken = sample_moves(piles[active].tolist())
        batch["group_id"] = piles[active]  # Moves from the same position share a baseline.
        piles[active] -= torch.where(taken > 0, taken, piles[active])
        winner[active] = torch.where(taken > 0, player, 1 - player)  # The last mover wins. An invalid move loses.
        turns.append((batch, active, player))
    for batch, active, player in turns:
        batch["reward"] = torch.where(winner[active] == player, 1.0, -1.0)
    moves = cat_batches([batch for batch, _, _ in turns])
    moves["episode_id"] = torch.arange(len(moves))  # Rows with the same episode_id would count as one episode.
    return moves


def measure_optimal_rate():
    """Return the fraction of moves that leave a multiple of three stones, which forces a win."""
    piles = torch.tensor([2, 4] * 24)
    return (sample_moves(piles.tolist())[1] == piles % 3).float().mean()


rate_before = measure_optimal_rate()
for _ in range(30):
    learner.step(GroupAdvantage()(learner.score(run_games(32))))
print(f"Optimal moves: {rate_before:.0%} before, {measure_optimal_rate():.0%} after {learner.version} updates")
