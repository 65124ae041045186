/*
 * edits.h
 *	  Noticing changes to the extension's tables that morphreg did not make.
 */
#ifndef MORPHREG_EDITS_H
#define MORPHREG_EDITS_H

#include "core/pg/table_shape.h"

/* Moves just before and just after an edit of a table in this database commits. */
typedef uint32 Edition;

extern void edits_init(void);
extern Edition table_edition_in(const TableSpec *table, Oid database);
extern Edition table_edition(const TableSpec *table);
extern bool table_is_being_edited(const TableSpec *table);
extern void note_edit(const TableSpec *table);

#endif
