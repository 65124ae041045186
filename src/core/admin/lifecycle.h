/*
 * lifecycle.h
 *	  Following CREATE EXTENSION, DROP EXTENSION, DROP DATABASE and DISCARD ALL.
 */
#ifndef MORPHREG_LIFECYCLE_H
#define MORPHREG_LIFECYCLE_H

extern void lifecycle_init(void);

#endif
