"""An MCP server with state. Each episode has a process of its own."""

from mcp.server import MCPServer

server, stock = MCPServer("stock"), {"bolts": 41, "nuts": 17}


@server.tool()
def take(item: str, count: int = 0) -> int:
    """Take so many of an item from the stock, and see how many are left."""
    stock[item] -= count
    return stock[item]


server.run()
