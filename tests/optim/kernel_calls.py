"""Each optimizer kernel launched at the sizes of published models, for compiling without a GPU."""

import torch

from fastfm.kernels.gpu import optim

# Rule, moments, row width, dtype: Criteo's tables, then DLRM's.
CASES = [
    ("adam", 2, 16, torch.float32),
    ("adam", 2, 1, torch.float32),
    ("ftrl", 2, 16, torch.float32),
    ("sgd", 0, 16, torch.float32),
    ("adagrad", 1, 16, torch.float64),
    ("rowwise", 1, 128, torch.bfloat16),
]


def launch_optimizer_kernels(device="cpu", entries=4096 * 39, table_rows=1000):
    """Calls the launchers directly, and reads no result."""
    rows = torch.zeros(entries, dtype=torch.int64, device=device)
    step, settings = torch.zeros((), device=device), torch.zeros(10, dtype=torch.float64, device=device)
    for rule, count, width, dtype in CASES:
        table = torch.zeros(table_rows, width, dtype=dtype, device=device)
        values = table.new_zeros(entries, width)
        moment = torch.ones(table_rows, device=device) if rule == "rowwise" else torch.ones_like(table)
        roundings = rows.new_zeros(()) if dtype == torch.bfloat16 else None
        optim.update(rule, table, rows, values, [moment] * count, step, roundings, lambda device: settings)

    def settings_on(device):
        return settings

    # Tables that share their launches.
    tables = [torch.zeros(table_rows, 16, device=device) for _ in range(2)]
    values = tables[0].new_zeros(64, 16)
    optim._apply(
        [
            optim._Update("adam", each, rows[:64], values, [each + 1] * 2, step, None, settings_on)
            for each in tables
        ]
    )
