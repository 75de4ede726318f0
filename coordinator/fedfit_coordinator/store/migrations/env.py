"""Alembic runs this inside the transaction that `Database` opened."""

from alembic import context

from fedfit_coordinator.store.tables import metadata

context.configure(
    connection=context.config.attributes["connection"],
    target_metadata=metadata,
    render_as_batch=True,
)
with context.begin_transaction():
    context.run_migrations()
