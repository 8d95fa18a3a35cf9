# Writes the ```cpp blocks of some pages to the file `output`. Errors point into the pages.
BEGIN { print "#include \"tests/docs/context.h\"\nnamespace manual {" > output }
/^```cpp$/ { inside = 1; printf "void sample_%d() {\n#line %d \"%s\"\n", ++count, FNR + 1, FILENAME > output; next }
inside && /^```$/ { inside = 0; print "}" > output }
inside { print (/^#include/ ? "" : $0) > output }
END { print "}" > output }
