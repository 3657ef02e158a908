"""Results for people and for other tools: tables, reports and exports."""
