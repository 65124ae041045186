EXTENSION = morphreg
MODULE_big = morphreg

# VPATH builds run this file from another directory.
here := $(dir $(firstword $(MAKEFILE_LIST)))
in_tree = $(sort $(patsubst $(here)%,%,$(wildcard $(addprefix $(here),$(1)))))

# The library takes its version from the control file.
EXTVERSION := $(shell sed -n "s/^default_version = '\(.*\)'/\1/p" $(here)morphreg.control)

OBJS = $(patsubst %.c,%.o,$(call in_tree,src/*.c src/*/*.c src/*/*/*.c))
PG_CPPFLAGS = -I$(here)src -DMORPHREG_VERSION='"$(EXTVERSION)"'

# CREATE EXTENSION runs the first release's script and then each update, so every
# object is written once.  A directory sql/updates/OLD--NEW makes one update.
INSTALL_PARTS = $(patsubst %,sql/install/%.sql,core directory ring chain idempotency pool access)
UPDATES = $(patsubst sql/updates/%/begin.sql,%,$(call in_tree,sql/updates/*/begin.sql))
DATA_built = $(patsubst %,morphreg--%.sql,0.1.0 $(UPDATES))

REGRESS = $(basename $(notdir $(call in_tree,sql/*.sql)))
REGRESS_OPTS = --load-extension=morphreg --encoding=UTF8 --no-locale
ISOLATION = $(basename $(notdir $(call in_tree,test/isolation/specs/*.spec)))
ISOLATION_OPTS := $(REGRESS_OPTS) --inputdir=$(here)test/isolation

PG_CONFIG ?= pg_config
PGXS := $(wildcard $(shell $(PG_CONFIG) --pgxs 2>/dev/null))
ifdef PGXS
include $(PGXS)
else
# "make test" and "make demo" must get far enough to install PostgreSQL.
all install installcheck clean:
	$(error "$(PG_CONFIG) --pgxs" finds no PGXS: install PostgreSQL's development files, or set PG_CONFIG)
endif

SHLIB_LINK += $(filter -lcrypto,$(LIBS))

# The server loads libraries into one namespace: export only the entry points.
ifeq ($(PORTNAME),linux)
SHLIB_LINK += -Wl,--version-script=$(here)src/exports.map
endif

# A call is short and crosses many files, so inlining across them pays. LTO= turns it off.
ifneq (,$(findstring Free Software Foundation,$(shell $(CC) --version 2>/dev/null)))
LTO ?= -flto -flto-partition=one -fno-plt
endif
override CFLAGS += $(LTO)

$(OBJS): $(call in_tree,src/*.h src/*/*.h src/*/*/*.h) morphreg.control $(here)Makefile

# A VPATH build starts without the directories of its objects.
$(OBJS): | object-directories
.PHONY: object-directories
object-directories:
	@$(MKDIR_P) $(sort $(dir $(OBJS)))

morphreg--0.1.0.sql: $(INSTALL_PARTS)
	cat $^ > $@

# The directory is a prerequisite so that removing a part is noticed.
define update_rule
morphreg--$(1).sql: sql/updates/$(1)/begin.sql \
		$(filter-out %/begin.sql %/end.sql,$(call in_tree,sql/updates/$(1)/*.sql)) \
		sql/updates/$(1)/end.sql sql/updates/$(1)
	cat $$(filter %.sql,$$^) > $$@
endef
$(foreach update,$(UPDATES),$(eval $(call update_rule,$(update))))

include $(here)scripts/dev.mk
