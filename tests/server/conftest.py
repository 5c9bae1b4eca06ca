import pytest_asyncio
from lsp_editor import capable_client, running_editor


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def session():
    async with running_editor(capable_client()) as editor:
        yield editor


@pytest_asyncio.fixture(loop_scope="module")
async def editor(session):
    """One server for all the tests of a file, as its worker is slow to start."""
    yield session
    while session.texts:
        session.close(next(iter(session.texts)))
    trouble = [message.message for message in session.client.messages]
    trouble += (message.message for message in session.client.log_messages if "internal error" in message.message)
    trouble += (message.message for message in session.client.log_messages if message.type.name == "Error")
    session.client.messages.clear()
    session.client.log_messages.clear()
    assert trouble == []
