"""What does an all-reduce do to a value that was reduced already?"""

import pandas as pd
import torch

from aria_tiny_lab.core.processes.group import Group
from aria_tiny_lab.core.processes.ranks import Host
from aria_tiny_lab.core.processes.rendezvous import Rendezvous


class Reducer:
    def __init__(self, rank: int, rendezvous: Rendezvous) -> None:
        self.group = Group(rank, rendezvous)

    def run(self) -> dict[str, float]:
        partial = torch.tensor([self.group.rank + 1.0])
        once = self.group.all_reduce(partial, "first")
        twice = self.group.all_reduce(once, "second")
        return {"starts with": partial.item(), "after one all-reduce": once.item(), "after two": twice.item()}


def reduce_twice(size: int) -> pd.DataFrame:
    with Host([__name__]) as host, host.ranks(size, Reducer) as ranks:
        return pd.DataFrame(ranks.call("run")).rename_axis("rank")
