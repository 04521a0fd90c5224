"""From count tables to concept vectors."""
