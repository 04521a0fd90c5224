"""From count tables to each label's words, phrases and relations."""
