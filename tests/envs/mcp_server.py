"""An MCP server. With an argument it serves HTTP on that port, and otherwise it reads standard input."""

import asyncio
import collections
import io
import os
import sys

from mcp.server.mcpserver import Context, Image, MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from pydantic import BaseModel

server = MCPServer("shop", log_level="CRITICAL")
carts = collections.defaultdict(list)


class Item(BaseModel):
    name: str


@server.tool()
def put(item: Item, context: Context) -> str:
    """Puts an item in the cart."""
    cart = carts[(context.headers or {}).get("mcp-session-id")]
    cart.append(item.name)
    return "+".join(cart)


@server.tool()
def about(context: Context) -> str:
    return f"{os.getpid()} {os.environ.get('SHOP_KEY')} {(context.headers or {}).get('x-key')}"


@server.tool()
async def wait(seconds: float) -> str:
    await asyncio.sleep(seconds)
    if seconds < 0:
        raise ToolError("Time cannot go back.")
    return "Waited."


@server.tool(structured_output=False)
def photo() -> list:
    from PIL import Image as Pillow

    Pillow.new("RGB", (16, 16), "red").save(data := io.BytesIO(), "png")
    return ["Here.", Image(data=data.getvalue(), format="png")]


if __name__ == "__main__":
    server.run("streamable-http", host="127.0.0.1", port=int(sys.argv[1])) if sys.argv[1:] else server.run()
