# A coordinator on PostgreSQL, behind Caddy, which gets and renews its own certificate.
# Put these in a file named .env beside this one, and run `docker compose up -d`:
#   FEDFIT_DOMAIN=fleet.example.org
#   FEDFIT_ADMIN_TOKEN=...    from `openssl rand -hex 32`
#   POSTGRES_PASSWORD=...     likewise
name: fedfit

services:
  database:
    image: postgres:17
    restart: unless-stopped
    environment:
      POSTGRES_USER: fedfit
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set it in .env}
    volumes:
      - database:/var/lib/postgresql/data
    networks: [inner]
    healthcheck:
      # Over TCP, as the server that sets up a new database listens only on a socket file.
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, fedfit]
      interval: 5s
      retries: 12

  coordinator:
    build: ../..
    restart: unless-stopped
    environment:
      FEDFIT_DB: postgresql://fedfit@database/fedfit
      # Apart from the URL, in which some characters would need escaping.
      PGPASSWORD: ${POSTGRES_PASSWORD:?set it in .env}
      FEDFIT_ADMIN_TOKEN: ${FEDFIT_ADMIN_TOKEN:?set it in .env}
      FEDFIT_PUBLIC_URL: https://${FEDFIT_DOMAIN:?set it in .env}
      # Caddy ends TLS, and no port of this container is published.
      FEDFIT_PLAIN_HTTP: "true"
    # The outer one lets it fetch the weights for a federation that the dashboard creates.
    networks: [inner, outer]
    depends_on:
      database: { condition: service_healthy }
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    stop_grace_period: 60s

  proxy:
    image: caddy:2
    restart: unless-stopped
    command: [caddy, reverse-proxy, --from, "${FEDFIT_DOMAIN:?set it in .env}", --to, "coordinator:8470"]
    ports: ["80:80", "443:443"]
    volumes:
      - certificates:/data
    networks: [inner, outer]
    depends_on:
      coordinator: { condition: service_healthy }

networks:
  inner: { internal: true }
  outer:

volumes:
  database:
  certificates:
