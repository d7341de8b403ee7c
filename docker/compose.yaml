# PostgreSQL, the API and a worker for each GPU of this machine. See docs/deployment.md.
name: loomtune

x-loomtune: &loomtune
  environment:
    # The password travels apart from the URL, so that it may hold any character.
    LOOMTUNE_DATABASE_URL: postgresql://loomtune@database/loomtune
    PGPASSWORD: ${POSTGRES_PASSWORD:?set POSTGRES_PASSWORD}
  depends_on:
    database:
      condition: service_healthy
  restart: unless-stopped
  init: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  stop_grace_period: 30s

services:
  database:
    image: postgres:17
    environment:
      POSTGRES_USER: loomtune
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set POSTGRES_PASSWORD}
    volumes: ["data:/var/lib/postgresql/data"]
    healthcheck:
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, loomtune]
      interval: 2s
      retries: 30
    restart: unless-stopped

  api:
    <<: *loomtune
    build:
      context: ..
      dockerfile: docker/api.Dockerfile
    ports: ["${LOOMTUNE_PUBLISH:-127.0.0.1:8000}:8000"]

  worker:
    <<: *loomtune
    build:
      context: ..
      dockerfile: docker/worker.Dockerfile
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: all, capabilities: [gpu]}

volumes:
  data:
