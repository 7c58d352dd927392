"""Advantages, losses and reducers: tensor operations that depend on no model, tokenizer or config."""

from rlmods.objectives.advantages import GroupAdvantage
from rlmods.objectives.control_gae import FrameGAE
from rlmods.objectives.corrections import IcePop, TruncatedIS
from rlmods.objectives.decoupled import DecoupledAdvantage
from rlmods.objectives.distillation import DistillationLoss
from rlmods.objectives.grpo import GRPOLoss
from rlmods.objectives.ilql import ILQLLoss
from rlmods.objectives.kto import KTOLoss
from rlmods.objectives.loss import Loss, SumLoss
from rlmods.objectives.pairs import BestWorstPairs, PairLoss
from rlmods.objectives.ppo import PPOLoss
from rlmods.objectives.preference import DPOLoss, RewardModelLoss
from rlmods.objectives.reducers import ConstantLength, SequenceMean, TokenMean
from rlmods.objectives.reference_free import ORPOLoss, SimPOLoss
from rlmods.objectives.returns import GAE, ReinforceAdvantage
from rlmods.objectives.score_centering import ScoreCentering
from rlmods.objectives.supervised import ProcessRewardLoss, SFTLoss
from rlmods.objectives.surrogates import CISPO, SAPO, PPOClip, ProbabilityShiftMask, SequenceClip
from rlmods.objectives.token_loss import TokenLoss

__all__ = [
    "CISPO",
    "GAE",
    "SAPO",
    "BestWorstPairs",
    "ConstantLength",
    "DPOLoss",
    "DecoupledAdvantage",
    "DistillationLoss",
    "FrameGAE",
    "GRPOLoss",
    "GroupAdvantage",
    "ILQLLoss",
    "IcePop",
    "KTOLoss",
    "Loss",
    "ORPOLoss",
    "PPOClip",
    "PPOLoss",
    "PairLoss",
    "ProbabilityShiftMask",
    "ProcessRewardLoss",
    "ReinforceAdvantage",
    "RewardModelLoss",
    "SFTLoss",
    "ScoreCentering",
    "SequenceClip",
    "SequenceMean",
    "SimPOLoss",
    "SumLoss",
    "TokenLoss",
    "TokenMean",
    "TruncatedIS",
]
