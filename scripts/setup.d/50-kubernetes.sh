# shellcheck shell=bash disable=SC2154
# The programs of a one-node cluster. An idle cluster uses much CPU, so the tests start it
# themselves, through scripts/k8s-hold.sh.
need_apt containernetworking-plugins iproute2 jq socat
# Docker's own packages bring these two under another name.
if ! command -v containerd >/dev/null || ! command -v runc >/dev/null; then need_apt containerd runc; fi
need_conda k8s kubernetes-server=1.34 kubernetes-node=1.34 kubernetes-client=1.34 etcd
export SANDBOX_TEST_K8S_TOOLS=$cache/conda-k8s/bin SANDBOX_TEST_K8S_ROOT_TAR=$cache/image-debian/root.tar
