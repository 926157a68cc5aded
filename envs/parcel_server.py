"""An MCP server that says where a parcel is. parcel_agent.py starts it."""

import zlib

CITIES = ["Oslo", "Lima", "Cairo", "Tokyo", "Paris", "Delhi", "Rome", "Sydney"]


def track(number: int) -> str:
    """Returns the city in which a parcel is now."""
    return CITIES[zlib.crc32(str(number).encode()) % len(CITIES)]


if __name__ == "__main__":
    from mcp.server import MCPServer

    server = MCPServer("parcels", log_level="ERROR")
    server.add_tool(track)
    server.run()
