"""Make the transactions of a Prefect server on SQLite wait for each other instead of failing.

Most of Prefect's routes begin a deferred transaction, read, and then write. If another
connection has written in between, SQLite refuses the write at once, whatever its busy timeout,
and the request gets 503. A transaction that takes the write lock as it begins can wait for it.
"""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import asynccontextmanager

from prefect.server.database.configurations import SQLITE_BEGIN_MODE, AioSqliteConfiguration
from prefect.server.database.dependencies import set_database_config
from prefect.settings import PREFECT_API_DATABASE_CONNECTION_URL
from sqlalchemy.ext.asyncio import AsyncSession, AsyncSessionTransaction


class _SerializedSqlite(AioSqliteConfiguration):
    def __init__(self, connection_url: str) -> None:
        super().__init__(connection_url)
        # SQLite's own waiters are served in no order, and each holds a connection of the pool.
        self._writer = asyncio.Lock()

    @asynccontextmanager
    async def begin_transaction(
        self, session: AsyncSession, with_for_update: bool = False
    ) -> AsyncGenerator[AsyncSessionTransaction, None]:
        async with asyncio.timeout(self.timeout):
            await self._writer.acquire()
        try:
            async with super().begin_transaction(session, with_for_update=True) as transaction:
                await session.connection()  # This sends BEGIN IMMEDIATE.
                # A session that is opened within this one must not wait for the same lock.
                SQLITE_BEGIN_MODE.set(None)
                yield transaction
        finally:
            self._writer.release()


def serialize_transactions() -> None:
    """Serialize SQLite's transactions, if Prefect uses it. Call this before creating the app."""
    if (url := PREFECT_API_DATABASE_CONNECTION_URL.value()).startswith("sqlite"):
        set_database_config(_SerializedSqlite(url))
