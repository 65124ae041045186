// Checks proofs with Go's sumdb/tlog. Each line of input is one of
//
//	record SEQ HASH SIZE ROOT PATH...
//	tree OLD_SIZE OLD_ROOT SIZE ROOT PATH...
//
// and gets "ok" or "bad" in answer.
package main

import (
	"bufio"
	"encoding/hex"
	"fmt"
	"log"
	"os"
	"strconv"
	"strings"

	"golang.org/x/mod/sumdb/tlog"
)

func number(text string) int64 {
	n, err := strconv.ParseInt(text, 10, 64)
	if err != nil {
		log.Fatal(err)
	}
	return n
}

func hash(text string) (h tlog.Hash) {
	bytes, err := hex.DecodeString(text)
	if err != nil || len(bytes) != len(h) {
		log.Fatalf("not a hash: %s", text)
	}
	copy(h[:], bytes)
	return h
}

func check(fields []string) error {
	subject, subjectHash := number(fields[1]), hash(fields[2])
	size, root := number(fields[3]), hash(fields[4])
	var path []tlog.Hash
	for _, text := range fields[5:] {
		path = append(path, hash(text))
	}
	if fields[0] == "record" {
		return tlog.CheckRecord(path, size, root, subject-1, tlog.RecordHash(subjectHash[:]))
	}
	return tlog.CheckTree(path, size, root, subject, subjectHash)
}

func main() {
	for lines := bufio.NewScanner(os.Stdin); lines.Scan(); {
		if check(strings.Fields(lines.Text())) == nil {
			fmt.Println("ok")
		} else {
			fmt.Println("bad")
		}
	}
}
