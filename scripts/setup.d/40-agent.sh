# shellcheck shell=bash disable=SC2154
# Redis for the session store, and the official MCP client for `sandbox mcp`.
need_apt redis-server curl
need_pip mcp mcp==2.4.1
export SANDBOX_TEST_MCP_PYTHON=$cache/pip-mcp/bin/python
