"""From a schema and a memory budget to the arrays that a sink stores."""
