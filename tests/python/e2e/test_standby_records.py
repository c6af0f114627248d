"""The file in which a job's processes leave their records for the standby."""

import os

from stillframe._standby.orders import VARIABLE, Orders


def test_a_record_that_a_kill_has_cut_is_not_filled_up_from_the_next(monkeypatch):
    with open(os.memfd_create("records"), "r+b") as file:
        monkeypatch.setenv(VARIABLE, f"{os.getpid()} 1 {file.fileno()} -1 0 0 1 -1 -1")
        monkeypatch.setenv("PYTHONPATH", "")
        orders = Orders()
        orders.write_record(0, "whole")
        whole, start = orders.read_records(), file.seek(0, os.SEEK_END)
        assert list(whole) == [0]
        orders.write_record(1, "cut")
        for size in range(1, file.seek(0, os.SEEK_END) - start):
            file.truncate(start)
            orders.write_record(1, "cut")
            file.truncate(start + size)
            orders.write_record(2, "later" * 10)
            assert 1 not in orders.read_records()
            assert orders.read_records()[0] == whole[0]
