"""What a program may catch when it sends on commit."""

from nbtasks.transactions.sends import SendAfterCommitError

__all__ = ["SendAfterCommitError"]
