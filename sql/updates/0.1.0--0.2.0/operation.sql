
-- Operation

COMMENT ON FUNCTION morphreg.check_install IS
    'look for anything that would weaken a promise unnoticed';
