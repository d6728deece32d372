"""Matrix products, their epilogues and the copies that prepare their operands."""
