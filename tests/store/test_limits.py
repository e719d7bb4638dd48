"""Where a store cannot be kept."""

import os

import pytest

from iceflow.model.errors import StoreError
from iceflow.store.disk import refuse_network_file_system


def mount_table(directory, kind):
    device = os.stat(directory).st_dev
    (table := directory / "mountinfo").write_text(
        "20 1 0:999999 / /other rw - nfs4 server:/other rw\n"
        f"21 1 {os.major(device)}:{os.minor(device)} / /mnt rw shared:1 - {kind} source rw\n"
    )
    return table


def test_a_network_file_system_is_refused_before_the_directory_exists(tmp_path):
    refuse_network_file_system(tmp_path / "new/state", mount_table(tmp_path, "ext4"))
    with pytest.raises(StoreError, match=r"network file system \(cifs\).*local disk"):
        refuse_network_file_system(tmp_path / "new/state", mount_table(tmp_path, "cifs"))
