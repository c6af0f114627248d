"""A directory on the kernel's own NFS server and client."""

import subprocess

from conftest import BUILD, shell

# These fill the kernel's tables as exportfs and mountd would. 9218 means a numbered file system,
# any port, and no check of subtrees.
EXPORT = r"""
    modprobe -a nfsd nfsv4
    mkdir /tmp/export /tmp/first /tmp/second
    mount -t tmpfs -o size=1000T none /tmp/export
    mount -t tmpfs none /var/lib
    mkdir -p /var/lib/nfs/v4recovery
    mount -t nfsd none /proc/fs/nfsd
    cd /proc/net/rpc
    echo 'nfsd 127.0.0.1 2147483647 all' > auth.unix.ip/channel
    echo 'all /tmp/export 2147483647 9218 65534 65534 0' > nfsd.export/channel
    printf '%s\n' 'all 1 \x00000000 2147483647 /tmp/export' > nfsd.fh/channel
    cd /proc/fs/nfsd
    echo '-3 +4' > versions
    echo 'tcp 2049' > portlist
    echo 2 > threads
    echo Y > v4_end_grace || true
    for client in first second; do
        busybox mount -t nfs4 127.0.0.1:/ /tmp/$client \
            -o vers=4.1,addr=127.0.0.1,clientaddr=127.0.0.1,nosharecache,actimeo=3600
    done
"""


def test_two_clients():
    shell(EXPORT)
    try:
        assert subprocess.run([BUILD / "tests/test_nfs"], cwd="/tmp/nvme").returncode == 0
    finally:
        shell("umount /tmp/first /tmp/second; echo 0 > /proc/fs/nfsd/threads; umount -l /var/lib")
